"""A head for GLM-5 Next's decoder, which transformers gives one only inside a multimodal model."""

from torch import nn
from transformers import GenerationMixin, Qwen3_5ForCausalLM
from transformers.models.glm5_next import modeling_glm5_next as glm


class Glm5NextForCausalLM(glm.Glm5NextPreTrainedModel, GenerationMixin):
    config: glm.Glm5NextTextConfig
    forward = Qwen3_5ForCausalLM.forward

    def __init__(self, config):
        super().__init__(config)
        self.model = glm.Glm5NextTextModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

import re

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from mixkern.cli import app
from tests.hf import tiny


def test_streams_the_greedy_reply_and_prints_the_speed(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(tiny.VOCAB)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer, stock = PreTrainedTokenizerFast(tokenizer_object=words), tiny.build("bamba")
    tokenizer.save_pretrained(tmp_path)
    stock.save_pretrained(tmp_path)
    ids = tokenizer("w5 w9 w40", return_tensors="pt").input_ids.to(stock.device)
    expected = tokenizer.decode(stock.generate(ids, max_new_tokens=6)[0, 3:])

    result = CliRunner().invoke(app, ["generate", str(tmp_path), "w5 w9 w40", "--max-new-tokens=6"])
    assert result.exit_code == 0, result.output
    assert result.stdout.strip() == expected
    assert re.search(r"3 prompt tokens.* 5 more at [\d.]+ tokens/s", result.stderr)

    result = CliRunner().invoke(app, ["generate", str(tmp_path), ""])
    assert result.exit_code == 2 and "no tokens" in result.stderr


def test_a_folder_without_a_model_is_an_error(tmp_path):
    result = CliRunner().invoke(app, ["generate", str(tmp_path), "Hello"])
    assert result.exit_code == 2 and "Traceback" not in result.output

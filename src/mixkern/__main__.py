from mixkern.cli import app

app(prog_name="mixkern")

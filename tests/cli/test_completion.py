"""Tab in real shells, after `dprep --install-completion` in an empty home folder."""

import functools
import os
import pty
import re
import select
import shutil
import subprocess
import sys

import pytest

from tests.cli.commands import COMMANDS
from tests.support import ROOT, write

COMPLETED = {
    "tok": "tokenize",
    "tokenize --tokeni": "tokenize --tokenizer",
    "convert --format nan": "convert --format nanotron",
    "blend build my-b": "blend build my-blend.yaml",
    "megatron merge-datasets --mu": "megatron merge-datasets --multimodal",
}
# In each, Ctrl-T writes the line that is being edited between << and >>, and clears it.
SHELLS = {
    "bash": (".bashrc", r"""bind -x '"\C-t": echo "<<$READLINE_LINE>>"; READLINE_LINE='"""),
    "zsh": (".zshrc", 'tell() { echo "<<$BUFFER>>"; BUFFER= }; zle -N tell; bindkey ^T tell'),
    "fish": (
        ".config/fish/config.fish",
        r"""bind \ct 'echo "<<"(commandline)">>"; commandline ""'""",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_choices_and_paths(shell, tmp_path):
    if not shutil.which(shell) and not os.environ.get("CI"):
        pytest.skip(f"{shell} is not installed")
    start_up, binding = SHELLS[shell]
    write(tmp_path / start_up, f"{binding}\necho '<<'ready'>>'\n")
    write(tmp_path / "my-blend.yaml", "")
    # Without this folder, fish starts to read every man page in the background.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = {"HOME": str(tmp_path), "PATH": path, "TERM": "xterm"}
    place = {"cwd": tmp_path, "env": variables | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}}
    subprocess.run([shell, "-c", "dprep --install-completion; exit"], check=True, **place)
    if shell == "zsh":
        [step] = re.findall(r"`(echo .* >> ~/.zshrc)`", (ROOT / "docs/flags.md").read_text())
        subprocess.run([shell, "-c", step], check=True, **place)

    terminal, its_end = pty.openpty()
    log_in = functools.partial(os.login_tty, its_end)
    with subprocess.Popen([shell, "-i"], preexec_fn=log_in, **place) as process:
        try:
            assert told(terminal) == "ready"
            for typed, completed in COMPLETED.items():
                os.write(terminal, f"dprep {typed}\t\x14".encode())
                assert told(terminal) == f"dprep {completed}"
        finally:
            process.kill()
            os.close(terminal)
            os.close(its_end)


def told(terminal):
    seen = b""
    while not (found := re.search(rb"<<(.*?)>>", seen)):
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096)
    return found[1].decode().strip()


@pytest.fixture
def offered(dprep, monkeypatch):
    def ask(line):
        monkeypatch.setenv("_DPREP_COMPLETE", "complete_fish")
        monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "get-args")
        monkeypatch.setenv("_TYPER_COMPLETE_ARGS", f"dprep {line}")
        return set(dprep().out.splitlines())

    return ask


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_offered_and_nothing_else(offered, command):
    assert offered(f"{command} -") == COMMANDS[command]


def test_choices_are_offered_after_other_flags(offered):
    assert offered("megatron preprocess-data --input x --on-error ") == {"fail", "skip"}
    assert offered("tokenize x --limit many --text-unit ") == {"line", "file"}
    assert offered("blend ") == {"build", "plan", "diff", "export"}

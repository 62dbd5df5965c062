"""No secret reaches a message, a log or the terminal, and hiding them costs no output. All secrets here are made up."""

import json
import os
import select
import signal
import subprocess
import sys
import termios
from base64 import b64encode
from urllib.parse import quote

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.launch.start import check_addresses
from posttrain.redaction.filter import StreamRedactor
from posttrain.redaction.secrets import SECRET_NAMES_VARIABLE, Redactor, secret_names
from posttrain.steps.data_commands import show_data
from posttrain.tools.host import ToolHost
from posttrain.utils.errors import InputError, RowError, StepError
from support.files import write_rows
from support.scoring import scorer_for, totals

KEY = "sk-made-up-4f9a07c1"
PARTS = st.from_regex(r"[G-Z][0-9][G-Zg-z0-9]{2,8}", fullmatch=True)
START = """
import ctypes, os, signal, subprocess, sys
from pathlib import Path
from posttrain.redaction import streams
"""


@given(st.lists(st.tuples(PARTS, st.sampled_from([*"/#?@:&\\' é[", "%2F", "%40", ""])), min_size=1, max_size=3))
def test_no_part_of_a_password_is_left_in_what_a_client_says_of_its_proxy(parts):
    password = "".join(part + mark for part, mark in parts)
    address = f"http://u:{password}@127.0.0.1:8080"
    said = [address, repr(address), json.dumps(address), f"password {password}.", quote(address, safe="")]
    try:
        url = httpx.URL(address)
        said += [str(url), f"user {url.userinfo!r} and host {url.host!r}"]
    except httpx.InvalidURL as error:
        said.append(str(error))
    shown = Redactor({"https_proxy": address})("\n".join(said))
    assert not [part for part, _ in parts if part.lower() in shown.lower()], shown


@pytest.mark.parametrize(
    ("env", "text", "shown"),
    [
        ({"WANDB_API_KEY": f"{KEY}\n"}, f"key{KEY}!", "key***!"),
        ({"APPTAINER_DOCKER_PASSWORD": "swordfish"}, "Is swordfish right?", "Is *** right?"),
        ({"MY_JUDGE": KEY, SECRET_NAMES_VARIABLE: "MY_JUDGE"}, KEY, "***"),
        ({"HTTP_PROXY": "u:S3CRET#1@proxy:80"}, "Invalid port: 'S3CRET'", "Invalid port: '***'"),
        ({"HTTP_PROXY": "http://u:a%2Fb@proxy"}, f"Basic {b64encode(b'u:a/b').decode()}", "Basic ***"),
        ({"PIP_EXTRA_INDEX_URL": f"https://a/x https://{KEY}@b/y"}, f"as {KEY}", "as ***"),
        ({"PIP_INDEX_URL": f"https://a/x?token={KEY}&b=1"}, f"/x?token={KEY}&b=1", "/x?token=***&b=1"),
        ({"SIGNING_KEY": f"first-{KEY}\nsecond-{KEY}"}, f"second-{KEY}", "***"),
        ({"HTTP_PROXY": "http://u:train@proxy"}, "sft.train is training in /a/train/b", None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true", "SSH_KEY": "/tmp", "MAX_TOKENS": "8192"}, "true /tmp 8192", None),
    ],
)
def test_a_log_loses_its_secrets_and_nothing_else(env, text, shown):
    assert Redactor(env)(text) == (shown or text)


def test_the_stored_token_of_the_hub_is_a_secret(tmp_path):
    (tmp_path / "token").write_text(f"{KEY}\n")
    assert Redactor({"HF_HOME": str(tmp_path)})(f"with {KEY}") == "with ***"


@pytest.mark.parametrize("password", ["2", "42", "0.5", "123456", "1e-05", "test", "answer", "Password", '"', "a b"])
def test_a_common_password_leaves_results_whole_and_is_hidden_where_it_is_plainly_one(password):
    env = {"HTTPS_PROXY": f"http://u:{password}@proxy", "JUDGE_KEY": password}
    result = json.dumps({"answer": f"{password} https://a.example/?q=1 x://me@b", "scores": [2, 42, 0.5]})
    hide = Redactor(env, results=True)
    assert hide(result) == result
    assert hide(f"{env['HTTPS_PROXY']} JUDGE_KEY={password}") == "http://***@proxy JUDGE_KEY=***"


def test_only_variables_that_hold_a_secret_are_named():
    plain = {"HTTP_PROXY": "http://proxy:80", "IMAGE": "oras://host:5000/a@sha256:0a", "PWD": "/a", "MONKEY": "abc"}
    assert secret_names(plain | {"A_TOKEN": KEY, "INDEX": "https://u:a/b@host"}) == ["A_TOKEN", "INDEX"]


@pytest.mark.parametrize("kind", [StepError, RowError])
def test_a_message_loses_a_key(monkeypatch, kind):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert str(kind(f"Refused {KEY}")) == "Refused ***"


def test_a_tool_s_error_loses_a_key_before_the_model_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    (tool := tmp_path / "ask.py").write_text(f"def ask() -> str:\n    'Asks.'\n    raise OSError('403 for /?k={KEY}')")
    result, _ = ToolHost("function", str(tool), "ask", 0, False)("run", None, "ask", {}, 100)
    assert result.text == "Error: 403 for /?k=***"


def test_a_reward_s_error_loses_a_key_before_it_is_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    (own := tmp_path / "ask.py").write_text(f"def ask(completion):\n    raise OSError('403 for /?k={KEY}')")
    scorer = scorer_for(f"{own}:ask")
    assert totals(scorer, ["4"]) == [None] and "403 for /?k=***" in scorer.reasons()


def test_a_variable_is_a_secret_by_what_it_holds():
    env = {"EOS_TOKEN": "<|im_end|>", "PARTITION_KEY": "project_id", "PWD": "/gone", "MYSQL_PWD": KEY}
    assert secret_names(env | {"HEADERS": f"Authorization=Bearer {KEY}"}) == ["MYSQL_PWD", "HEADERS"]


def test_a_dump_says_which_rows_lose_a_secret(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": said} for said in ("A", f"Use {KEY}")])
    show_data({"path": str(path)}, None, True, None, None, 0.1, [])
    out, err = capfd.readouterr()
    assert "Use ***" in out and "1 rows hold a secret" in err and "line 2" in err


def test_a_secret_that_arrives_in_pieces_is_hidden_and_other_bytes_pass(capfdbinary):
    line = b"\xff\xc3\xa9 " + KEY.encode() + b" s"
    for cut in range(len(line)):
        stream = StreamRedactor(Redactor({"A_KEY": KEY}))
        for piece in (line[:cut], line[cut:]):
            stream.feed(piece)
            stream.pause()
        stream.flush()
        assert capfdbinary.readouterr().out == b"\xff\xc3\xa9 *** s"


def test_a_secret_whose_end_begins_another_is_not_cut(capfdbinary):
    stream = StreamRedactor(Redactor({"A_KEY": KEY, "B_KEY": f"{KEY[-2:]}-and-more"}))
    stream.feed(f"{KEY}-a".encode())
    stream.pause()
    stream.flush()
    assert capfdbinary.readouterr().out == b"***-a"


def start(code, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    env = os.environ | {"JUDGE_KEY": KEY, "HTTPS_PROXY": "http://u:answer@127.0.0.1:1"}
    return subprocess.Popen([sys.executable, "-c", START + code], env=env, **streams)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(75)", 75), ("os.kill(os.getpid(), signal.SIGKILL)", -9), ("os.killpg(0, signal.SIGTERM)", -15)],
)
def test_every_writer_is_filtered_to_the_last_word(ending, status):
    process = start(
        "streams.filter_command()\n"
        "print('answer', os.environ['JUDGE_KEY'], flush=True)\n"
        "subprocess.run('echo child $HTTPS_PROXY answer >&2', shell=True)\n"
        "ctypes.CDLL(None).dprintf(2, b'C %s', os.environb[b'JUDGE_KEY'])\n" + ending,
        start_new_session=True,
    )
    assert process.communicate() == (b"answer ***\n", b"child http://***@127.0.0.1:1 ***\nC ***")
    assert process.returncode == status


def test_all_output_is_in_its_file_and_in_order_when_the_command_ends(tmp_path):
    code = "streams.filter_command()\nfor n in range(20000): os.write(1 + n % 2, b'%d\\n' % n)\n"
    with (tmp_path / "out").open("w") as file:
        assert start(code + "raise KeyError(os.environ['JUDGE_KEY'])", stdout=file, stderr=file).wait() == 1
    lines = (tmp_path / "out").read_text().splitlines()
    assert lines[:20000] == list(map(str, range(20000))) and lines[-1] == "KeyError: '***'"


def test_a_log_is_whole_once_it_is_drained(tmp_path):
    code = "streams.log_to(Path('log'))\nprint('a', os.environ['JUDGE_KEY'], end='')\nstreams.drain()\n"
    assert start(code + "assert Path('log').read_text() == 'a ***'", cwd=tmp_path).communicate() == (b"", b"")
    assert (tmp_path / "log").read_text() == "a ***"


def test_a_result_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = start("streams.filter_command()\nprint('a result')", stdout=full)
    assert b"No space left" in process.communicate()[1] and process.returncode == 1


def test_a_reader_that_leaves_ends_the_writer():
    code = "signal.signal(signal.SIGPIPE, signal.SIG_DFL)\nstreams.filter_command()\nwhile True: print('y')"
    with start(code) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
    assert process.returncode == -signal.SIGPIPE


def test_a_terminal_stays_one_and_shows_a_prompt_before_its_answer():
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (30, 111))
    code = "streams.filter_command()\nprint(os.get_terminal_size(2).columns, input('> '), os.environ['JUDGE_KEY'])"
    process = start(code, stdin=terminal, stdout=terminal, stderr=terminal)

    def read_until(ending):
        shown = b""
        while not shown.endswith(ending):
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 1000)
        return shown

    assert read_until(b"> ") == b"> "
    os.write(screen, b"hi\n")
    assert read_until(b"***\r\n") == b"hi\r\n111 hi ***\r\n" and process.wait() == 0
    os.close(screen), os.close(terminal)


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("HTTPS_PROXY", "http://u:S3CRET#1@127.0.0.1:80"),
        ("https_proxy", "u:S3CRET/1@127.0.0.1:80"),
        ("ALL_PROXY", "http://u:12?S3CRET@127.0.0.1"),
        ("HTTP_PROXY", "http://u:S3CRET"),
        ("HTTP_PROXY", "htp://u:S3CRET@127.0.0.1"),
        ("HTTP_PROXY", "http://u:S3CRET@127.0.0.1:99999"),
        ("HF_ENDPOINT", "u:S3CRET@127.0.0.1"),
        ("HF_ENDPOINT", "http://u:S3CRET@"),
        ("OPENAI_BASE_URL", "http://u:S3CRET@127.0.0.1 /v1"),
    ],
)
def test_a_malformed_address_is_refused_by_its_variable_s_name(monkeypatch, name, address):
    monkeypatch.setenv(name, address)
    with pytest.raises(InputError, match=f"The variable {name} holds no valid address") as refused:
        check_addresses()
    assert "S3CRET" not in refused.value.args[0]


@pytest.mark.parametrize(
    "address",
    [
        "",
        "proxy:8080",
        "http://u:p@ss@proxy/",
        "http://u:a%23b@[::1]:80",
        "socks5://proxy",
        "HTTP://a_b",
        "socks://proxy:9/",
    ],
)
def test_a_usable_proxy_is_taken(monkeypatch, address):
    monkeypatch.setenv("https_proxy", address)
    assert check_addresses() is None

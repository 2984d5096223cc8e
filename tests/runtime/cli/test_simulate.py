"""`pagejax simulate`, and the workload files that it reads."""

import json
import os
import re
import subprocess

import pytest
from absl import flags

from pagejax.runtime.cli.simulate import command as simulate
from pagejax.runtime.cli.simulate.workload_file import read_workload
from pagejax.scheduler.simulation.workload import Arrival
from tests.support.engines import binary

HEADER = "arrival_time,prompt_tokens,output_tokens\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
NOTED = "input_len,output_len,note\n"


def run(*arguments):
    flag_values = flags.FlagValues()
    simulate.define_flags(flag_values)
    simulate.run(flag_values, flag_values(["pagejax", *map(str, arguments)])[1:])


@pytest.fixture
def save(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "workload").write_bytes(text.encode(encoding))
        return str(tmp_path / "workload")

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER + "10,1200,5\n11.5,30,0",
        "# " + HEADER + "10,1200,5\n# a note\n" + "11.5,30,0\n",
        'Load test\r\n\r\n"Arrival Time";Prompt Tokens;Output Tokens;\r\n'
        "1 000,0;1 200;5;\r\n;;;\r\n1001,5;30;0;\r\n",
        HEADER.replace(",", "\t") + '0\t"1,200"\t5.0\n' + HEADER.replace(",", "\t") + "1.5e0\t 30\t0\n",
        "Time (s), local|arrival_time|input_len|Cost, USD|output_len\na|0|1200|1,5|5\nb|1.5|30|2,5|0\n",
        HEADER.replace(",", ",\t") + "0,\t1200,\t5\n1.5,\t30,\t0\n",
        "```csv\n" + HEADER + "1\u00a0000,1200,5\n1 001.5,30,0\n```\n",
        "sep=;\n" + HEADER.replace(",", ";") + '0;1200;5\n# a "note\n1,5;30;0\n',
        AZURE + "2023-11-16 23:59:59.2500000,1200,5\n2023-11-17 00:00:00.7500000,30,0\n",
        AZURE + "2024-05-10 00:00:00+00:00,1200,5\n2024-05-10 02:00:01.500000+02:00,30,0\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,a,1200,5\n6.5,b,30,0\n",
        '{"timestamp": 0, "input_length": 1200, "output_length": 5}\n\n'
        '{"timestamp": 1500, "input_length": "30", "output_length": 0, "priority": null}\n',
        '[\n{"timestamp_ms": 0, "input_tokens": 1200, "output_tokens": 5},\n'
        '{"timestamp_ms": 1500, "input_tokens": 30, "output_tokens": 0}]',
    ],
)
def test_one_workload_as_people_save_it(text, encoding, save):
    assert read_workload(save(text, encoding))[0] == [Arrival(0, 1200, 5), Arrival(1.5, 30, 0)]


@pytest.mark.parametrize(
    "cell",
    ['"a\n# b"', '"a\n# b\n\n9,9,c" ', '"a ""b""\n' + NOTED + '"', '5" disk', '"a" b', "x" * 200_000],
    ids=lambda cell: cell[:12],
)
def test_no_cell_costs_a_row(cell, save):
    arrivals, _ = read_workload(save(f"{NOTED}1,1,a\n2,1,{cell}\n3,1,c\n4,1,d\n"))
    assert [arrival.prompt_tokens for arrival in arrivals] == [1, 2, 3, 4]


def test_a_workload_from_a_pipe_is_read_whole():
    reader, writer = os.pipe()
    os.write(writer, (HEADER + "0,1,1\n" * 2000).encode())
    os.close(writer)
    with open(reader, "rb"):
        assert len(read_workload(f"/dev/fd/{reader}")[0]) == 2000


def test_it_imports_neither_jax_nor_numpy():
    options = binary("simulate", "--num_prompts=2", cache="", PYTHONPROFILEIMPORTTIME="1")
    log = subprocess.run(**options, capture_output=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "absl" in imported and not imported & {"jax", "numpy"}


def test_optional_columns_and_notes(save):
    text = "input_len,output_len,priority,deadline,dp_rank,dp_relax,hash_ids,user\n"
    text += f'9,2,-1,0.5,1,FALSE,"[{2**70}, 5]",José\n9,2,,,,,[5],\n1,1\n'
    arrivals, notes = read_workload(save(text, "cp1252"), limit=2, hash_block_size=4)
    assert arrivals == [
        Arrival(0, 9, 2, -1, 0.5, 1, False, (0, 1), 4),
        Arrival(0, 9, 2, blocks=(1,), block_size=4),
    ]
    assert notes == ["Ignored columns: user.", "No time column: all requests arrive at once."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no requests"),
        ("a,b\n1,2\n", "needs a CSV header"),
        (HEADER + "0,1,1\n#N/A,1,1\n", "line 3: arrival_time must be a number"),
        (HEADER + "0,2.000,1\n", "line 2: prompt_tokens must be a whole number"),
        (HEADER + '"1,003",1,1\n', "line 2: arrival_time is 1,003: is that 1003 or 1.003"),
        (HEADER + "1e305,1,1\n", "line 2: arrival_time must be a number"),
        (HEADER + "0,5,-1\n", "line 2: output_tokens must be at least 0"),
        (HEADER + "0,1,200,5\n", "line 2: 4 values, but the header has 3"),
        (HEADER + "0,5\n", "line 2: no value for output_tokens"),
        (HEADER + "0,1,1\n,1,1\n", "line 3: this request has no time"),
        (AZURE + "01/02/2024 10:00,1,1\n", "line 2: TIMESTAMP must be a number or an ISO date"),
        (AZURE + "1500,1,1\n", "line 2: .*--time_unit"),
        ("input_len,prompt_tokens,output_len\n1,2,3\n", "input_len and prompt_tokens mean the same"),
        ('{"input_len": 1, "output_len": 1}\n{"input_len": 1,\n', "line 2: not valid JSON"),
        (json.dumps({"input_len": 1, "output_len": 1}, indent=2), "line 1: this object spans lines"),
        (NOTED + '1,1,a\n1,1,"b\n1,1,c\n', "line 3: a quote opens here"),
        (NOTED + '1,1,"b\n1,1,c\n1,1,"d"\n', "line 2: a quote opens here"),
        (NOTED + '1,1,"b\nc"\nx,1,"d\ne"\n', "line 4: input_len must be a whole number"),
        ("note,input_len,output_len\na,1,1\n# b,1,1\n", "line 3: is this a comment or a request"),
        ("0,1,1\n" + HEADER + "1,1,1\n", "line 1: .*above the header"),
        ('"input_len": 1, "output_len": 1}\n{"input_len": 1, "output_len": 1}', "line 1: .*damaged"),
        ('{"input_len": 1, "output_len": 1, "input_len": 2}', "line 1: input_len and input_len"),
        ('Title\n[\n{"input_len": 1, "output_len": 1},\n# note\n{oops}]', "line 5: not valid JSON"),
        ('{"input_len": 1, "output_len": 1}\n3\n', "line 2: a request must be a JSON object"),
    ],
)
def test_a_bad_file_is_refused_by_line(text, message, save):
    with pytest.raises(ValueError, match=message):
        read_workload(save(text))


def test_policies_side_by_side_with_a_picture(tmp_path, capsys):
    picture = tmp_path / "timeline.png"
    options = ["--num_prompts=30", "--output_len=20", "--max_num_seqs=2", "--priority_mix=0:1,1:3"]
    run(*options, "--scheduling_policy=fcfs,priority", f"--timeline={picture}")
    output = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    assert output.startswith("Simulated, not measured: 30 requests")
    assert rows["simulated"] == ["fcfs", "priority"]
    assert rows["preemptions"][0] == "0" != rows["preemptions"][1]
    assert output.count("TTFT") == output.count("inter-token") == 2
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_file_with_a_trace_and_a_refusal(save, tmp_path, capsys):
    trace = tmp_path / "trace.json"
    path = save(AZURE + "0,40,2\n8000,40,2\n9000,4000,2\n")
    run(path, "--time_unit=ms", "--speedup=2", "--dp=2", "--num_pages=8", f"--trace_file={trace}")
    output = capsys.readouterr().out
    assert "3 requests over 4.500 s" in output
    assert "1 request(s) were refused" in output
    assert sum(record["name"] == "placed" for record in json.loads(trace.read_text())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scheduling_policy=lifo"], "--scheduling_policy takes"),
        (["--request_rate=nan"], "request_rate must be above 0"),
        (["--length_spread=1e200"], "length_spread"),
        (["--step_ms=0"], "step_ms"),
        (["--aging_seconds=3"], "--aging_seconds has no effect"),
        (["--state_us=3"], "--state_us has no effect"),
        (["--num_states=3"], "running requests need 512"),
        (["--windows=full,1k"], "--windows takes full or a number"),
        (["--windows=full,0"], "windows must be"),
        (["--num_prefixes=3"], "--num_prefixes has no effect"),
        (["x.csv", "--request_rate=3"], "--request_rate has no effect"),
        (["x.csv", "--trace_file=x.csv"], "would overwrite the workload"),
        (["--routing=router,round_robin", "--trace_file=t.json"], "holds one run"),
        (["--timeline=no/such/t.png"], "no folder"),
    ],
)
def test_bad_flags(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(*arguments)


def test_tenants_have_their_rows(save, capsys):
    rows = "".join(f"{tenant},100,8\n" for tenant in ["a"] * 90 + ["b"] * 30)
    workload = save("Tenant ID,input_len,output_len\n" + rows)
    run(workload, "--scheduling_policy=fcfs,fair", '--tenant_weights={"a": 3}', "--max_num_seqs=4")
    shares = [line.split()[-2:] for line in capsys.readouterr().out.splitlines() if "share while" in line]
    assert [float(share[:-1]) for share in shares[0]] == pytest.approx([100, 75], abs=2)


def test_adapters_take_turns_in_too_few_slots(save, capsys):
    def row(label, *arguments):
        run(*arguments)
        return float(re.search(rf"{label} +(\S+)", capsys.readouterr().out)[1])

    workload = save("adapter,input_len,output_len\n" + "x,9,200\ny,9,200\n,9,200\n")
    alone, together = (row(r"duration \(s\)", workload, f"--max_loras={count}") for count in (1, 2))
    assert alone == pytest.approx(2 * together, abs=0.15)
    assert row("adapter loads", "--adapter_mix=x:1,y:1,:1", "--max_loras=2", "--num_prompts=30") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max_loras=2"], "unless a request has an adapter"),
        (["--adapter_mix=a:1"], "Give --max_loras"),
        (['--tenant_weights={"a": 3}'], "unless --scheduling_policy has fair"),
        (['--tenant_weights={"c": 3}', "--scheduling_policy=fair", "--tenant_mix=a:1,b:1"], "names 'c'"),
        (["--tenant_mix=a"], "NAME:SHARE"),
        (["--max_prefill_hold_steps=4"], "no effect on one rank"),
    ],
)
def test_a_share_or_a_hold_without_effect_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(*arguments)


class TestEngineTrace:
    ENGINE = ("--step_ms=3", "--token_us=80", "--context_us=0.4", "--attention_ns=9", "--max_num_seqs=8")
    ENGINE += ("--dp=2", "--overlap_steps", "--windows=full,256")
    OTHER = ("--num_prompts=30", "--input_len=900", "--output_len=10", "--seed=1")

    @pytest.fixture(scope="class")
    @classmethod
    def trace(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("trace") / "trace.json"
        run(*cls.ENGINE, "--num_prompts=30", "--output_len=20", f"--trace_file={path}")
        return path.read_text()

    def table(self, capsys, *arguments):
        capsys.readouterr()
        run(*self.OTHER, *arguments)
        return [
            float(n.replace(",", ""))
            for n in re.findall(r"\d[\d,.]*", capsys.readouterr().out.split("\n\n")[1])
        ]

    @pytest.mark.parametrize(
        ("resave", "encoding"),
        [
            (str, "utf-8"),
            (lambda text: text.replace("\n", "\r\n"), "utf-16"),
            (lambda text: json.dumps({"traceEvents": json.loads(text)[::-1]}, indent=1), "utf-8-sig"),
        ],
    )
    def test_it_stands_in_for_the_engine(self, trace, resave, encoding, save, capsys):
        forecast = self.table(capsys, f"--engine_trace={save(resave(trace), encoding)}")
        assert forecast == pytest.approx(self.table(capsys, *self.ENGINE), rel=0.02)

    def test_a_flag_wins_and_a_far_longer_context_is_noted(self, trace, save, capsys):
        run(f"--engine_trace={save(trace)}", "--dp=1", "--num_prompts=2", "--input_len=30000")
        output = capsys.readouterr().out
        assert "on 1 rank(s)" in output and "the cost of attention there is a guess" in output

    @pytest.mark.parametrize(
        ("spoil", "message"),
        [
            (lambda text: text[:-9], "cut short"),
            (lambda text: "", "cut short"),
            (lambda text: "[1]", "does not describe an engine"),
            (lambda text: text.replace('"engine"', '"other"'), "does not describe an engine"),
            (lambda text: json.dumps(json.loads(text)[:12]), "Trace a longer run"),
            (
                lambda text: text.replace('"num_copies": 0', '"num_copies": NaN'),
                "num_copies must be a finite",
            ),
        ],
    )
    def test_a_bad_one_is_refused_with_its_cause(self, trace, spoil, message, save):
        with pytest.raises(ValueError, match=message):
            run(f"--engine_trace={save(spoil(trace))}")

    def test_it_is_not_overwritten(self, trace, save):
        path = save(trace)
        with pytest.raises(ValueError, match="would overwrite the engine's trace"):
            run(f"--engine_trace={path}", f"--trace_file={path}")

import bz2
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helmeff_ray.errors import InputError
from helmeff_ray.textfile import decode
from helmeff_ray.workload.reader import read_workload
from helmeff_ray.workload.tables import json_records

EXPECTED = [(1200, 30), (7, 0)]


def parquet(columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def reply(prompt, output, code=200):
    return {"response": {"status_code": code, "body": {"usage": {"input_tokens": prompt, "output_tokens": output}}}}


@pytest.fixture
def read(tmp_path):
    """The lengths of a file's requests, and its notes."""

    def call(content, name="w.csv", **chosen):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        workload, notes = read_workload(tmp_path / name, chosen, batch_size=1)
        return list(zip(workload.prompt_tokens, workload.output_tokens, strict=True)), "\n".join(notes)

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "a: café\n", "€;1’024;\u00a0\n", "$%^&*(#@!\x1b[0m”é", "1,2\n" * 3000 + "Größe"])
def test_text_that_is_not_prose_keeps_its_characters(text, encoding):
    assert decode(text.encode(encoding), "a file") == text


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.68,1200,30\r\nx,7,0",
        "\ufeffOutput Tokens;INPUT_TOKENS\n30;1200\n0;7\n",
        "My trace, March\n\nprompt_len\tcompletion_tokens\n\n1200\t30\n\t\n7\t0\n\n",
        "[2026] trace\nisl,osl\r1200,30\risl,osl\r7,0",
        'sep=,\nprompt_tokens, output_tokens, text\n"1,200", 30.0, "a\nb"\n7, 0,\n',
        "prompt_tokens;output_tokens;note\n1 200;30;é\n;;\n7;0;\n".encode("cp1252"),
        "isl,osl,note\n1200,30\n \n7,0,,,\n",
        "isl,osl,text\n1200,30,”\n7,0,é".encode()[:-1],
        "prompt_tokens\toutput_tokens\r\n1200\t30\r\n7\t0\r\n".encode("utf-16"),
        '{"input_length": 1200, "output_length": 30}\n\n{"output_length": 0, "input_length": "7"}\n',
        lines(*({"usage": {"prompt_tokens": p, "completion_tokens": o}} for p, o in EXPECTED)),
        lines(*(reply(*lengths) | {"error": None} for lengths in EXPECTED)),
        lines(*({"usageMetadata": {"promptTokenCount": p, "candidatesTokenCount": o}} for p, o in EXPECTED)),
        "\n".join(json.dumps(reply(*lengths), indent=1) for lengths in EXPECTED),
        json.dumps({"tags": ["a"], "log": {"requests": [reply(*lengths) for lengths in EXPECTED]}}, indent=1),
        '[\n {"isl": 1200, "osl": 30},\n {"isl": 7.0, "osl": 0}]',
        parquet({"Prompt Tokens": [1200.0, 7.0], "output_tokens": [30, 0]}),
        parquet({"response": [reply(*lengths)["response"] for lengths in EXPECTED]}),
    ],
)
def test_workloads_as_people_have_them(read, content):
    assert read(content)[0] == EXPECTED


def test_a_compressed_file_and_columns_named_by_the_user(read):
    content = gzip.compress(b"a,input_tokens,prompt_tokens\n30,1200,1\n0,7,1\n")
    requests, notes = read(content, "w.csv.gz", prompt_tokens="input_tokens", output_tokens="A")
    assert requests == EXPECTED and "ignored columns: prompt_tokens" in notes
    assert read(bz2.compress(b"isl,osl\n1200,30\n7,0"), "w.csv.bz2")[0] == EXPECTED
    with pytest.raises(InputError, match="damaged or cut short"):
        read(content[:-9], "w.csv.gz")


def test_a_dotted_column_reaches_into_objects(read):
    content = lines(*({"in": {"n": p}, "out": {"used": {"n": o}, "cap": 99}} for p, o in EXPECTED))
    requests, notes = read(content, prompt_tokens="in.n", output_tokens="out.used.n")
    assert requests == EXPECTED and "ignored columns: out.cap" in notes


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [
        ("status", "OK", "Failed"),
        ("Status Code", "201", "503"),
        ("http_status", "200.0", "0"),
        ("status", "200 OK", "429 Too Many Requests"),
        ("status", "completed", "something new"),
        ("error", "None", "reset by peer"),
        ("error_msg", "", "超时"),
        ("error_code", "0", "-1"),
        ("exception", "-", "TimeoutError()"),
        ("errors", "[]", "['boom']"),
        ("failed", "FALSE", "TRUE"),
        ("is_error", "0", "1"),
        ("success", "t", "f"),
        ("ok", "1", "0"),
        ("timed_out", "no", "yes"),
        ("completed", "true", "false"),
        ("exit_code", "0", "1"),
        ("finish_reason", "length", "abort"),
        ("outcome", "success", "timeout"),
    ],
)
def test_a_failure_in_any_spelling_is_skipped_and_counted(read, heading, good, bad):
    requests, notes = read(f"isl,osl,{heading}\n1200,30,{good}\n5,5,{bad}\n7,0,{good}\n-1,,{bad}\n")
    assert requests == EXPECTED and f"2 of 4 rows were skipped as failed ({heading} is" in notes


@pytest.mark.parametrize(
    "failure",
    [
        reply(5, 5, code=500),
        {"response": None, "error": {"code": "expired", "message": "too late"}},
        reply(5, 5) | {"error": "cut"},
        reply(5, 5) | {"meta": {"success": False}},
        reply(5, 5) | {"result": {"type": "errored"}},
    ],
)
def test_a_failure_counts_whichever_line_its_key_first_appears_on(read, monkeypatch, failure):
    monkeypatch.setattr(json_records, "_RECORDS_A_PIECE", 8)
    requests, notes = read(lines(*[reply(9, 2)] * 50, failure))
    assert requests == [(9, 2)] * 50 and "1 of 51 rows was skipped as failed (" in notes


def test_a_heading_that_only_looks_like_a_signal_fails_no_row(read):
    requests, notes = read("isl,osl,timeout,state,result\n1200,30,60,Ohio,404\n7,0,60,Utah,yes\n")
    assert requests == EXPECTED and "ignored columns: timeout, state, result" in notes
    requests, notes = read(lines(*(reply(*lengths) | {"user": {"status": "active"}} for lengths in EXPECTED)))
    assert requests == EXPECTED and "ignored columns: user.status" in notes
    assert read("isl,osl,status\n1200,30,paid\n7,0,free\n", status="")[0] == EXPECTED
    assert read("isl,osl,status\n1200,30,1\n5,5,0\n7,0,1\n", success="status")[0] == EXPECTED


def test_idle_rows_and_doubtful_ones_are_counted(read):
    requests, notes = read("t,isl,osl,status\n1,1200,30,ok\n2,0,0,ok\n3,,,ok\n4,7,0,\n")
    assert requests == EXPECTED and "2 of 4 rows were skipped as failed or idle" in notes
    assert "output_tokens is 0 in 1 of" in notes and "status is blank in 1 of" in notes


def test_odd_rows_far_into_a_file_lose_no_other_row(read):
    rows = ["12,3,abcdefghijklmnopqrstuvwxyz"] * 40_000
    requests, _ = read("\n".join(["isl,osl,text", *rows, '"1,024",5,\0', ",,", '6,6,"a\nb"', "8,8"]))
    assert requests == [(12, 3)] * 40_000 + [(1024, 5), (6, 6), (8, 8)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("title\nprompt_tokens,input_tokens,output_tokens\n1,2,3", "line 2: 'prompt_tokens' and 'input_tokens' could"),
        ("a,b\n1,2", "no column prompt_tokens among a, b"),
        ("prompt_tokens,output_tokens\n1,2\n\n-5,2", "line 4: prompt_tokens '-5' is not a whole number"),
        ("isl,osl\n1,2\n,\nisl,osl\n0,2", "line 5: prompt_tokens '0' is not a whole number from 1"),
        ("prompt_tokens,output_tokens\n1,2\n3,", "line 3: output_tokens is missing"),
        ("prompt_tokens,output_tokens\n1,2\n3", "line 3: output_tokens is missing"),
        ("prompt_tokens,output_tokens\n1,200,30", "line 2: it has 3 fields"),
        ("prompt_tokens,output_tokens\n1.000,2", "line 2: prompt_tokens '1.000' could be a fraction"),
        ("prompt_tokens,output_tokens\n2.5,2", "not a whole number"),
        ("prompt_tokens,output_tokens\n1,2\nmany,", "line 3: prompt_tokens 'many' is not a number"),
        ("day,prompt_tokens,output_tokens\na,1,2\nb,3,4\nAverage,2,3\n", "line 4: this is a total"),
        ("day,prompt_tokens,output_tokens\na,1,2\nSubtotal,1,2\nb,3,4\n", "line 3: this is a total"),
        ("prompt_tokens,output_tokens\n99999999999,2", "to 10,000,000"),
        ('prompt_tokens,output_tokens,text\n1,2,"never closed\n3,4,x\n', "line 2: a quote is misplaced"),
        ("isl,osl,count\n1,2,3\n1,2,", "line 3: count is missing"),
        ("isl,osl,count,requests_count\n1,2,0.5,1", "line 2: count '0.5' is not a whole number"),
        ("isl,osl,batch\n1,2,b-7", "line 2: batch_size 'b-7' is not a number .its heading is 'batch'"),
        ("isl,osl,success\n1,2,yes\n1,2,partly", "line 3: success 'partly' could mean success or failure"),
        ("isl,osl,status\n1,2,0\n1,2,1", "line 3: status '1' could mean success or failure"),
        ("isl,osl,status\n1,2,paid", "has no request.*status is 'paid'"),
        ("prompt_tokens,output_tokens\n", "has no rows"),
        ("[]", "has no rows"),
        ("", "is empty"),
        ('{"isl": 1, "osl": 2}\n{"isl": 1, "os', "line 2: not valid JSON"),
        ('{"isl": 1, "osl": 2}\n{"isl": true, "osl": 2}', "line 2: prompt_tokens 'True' is not a number"),
        ('{"isl": 1, "osl": 2}\n{"isl": 1, "osl": 2}\nnull\n', "line 3: expected an object"),
        ('{\n "name": "x",\n "runs": [{"a": 1}]\n}', "is valid JSON, but holds no list of requests.*name, runs"),
        ('{"a": [{"isl": 1, "osl": 2}], "b": [{"isl": 1, "osl": 2}]}', "a and b could each be the list"),
        ('// March\n{"isl": 1, "osl": 2}', "line 1: not valid JSON"),
        ("[[1, 2], [3, 4]]", "item 1: expected an object"),
        (lines({"a": {"isl": 1}, "b": {"isl": 2}, "osl": 1}), "'a.isl' and 'b.isl' could each be"),
        (parquet({"isl": [1, None], "osl": [1, 2]}), "row 2: prompt_tokens is missing"),
        (parquet({"isl": [1], "osl": [1]})[:-9], "damaged or cut short"),
        (gzip.compress(b"isl,osl\n1,2\n", mtime=0), "name must end in .gz"),
        ('isl,osl,text\n1,2,"a\nb"\n\n3\n', "line 5: output_tokens is missing"),
        ('isl,osl,text\n1,2,"open\n3,4,"x"\n', "line 2: a quote is misplaced"),
        (b"PK\3\4\0\0", "Save a spreadsheet as CSV"),
    ],
)
def test_no_row_is_dropped_or_guessed_silently(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.slow
def test_azures_trace_as_published(cli, a100, reference):
    trace = reference / "traces/AzureLLMInferenceTrace_conv.csv"
    (row,) = cli("predict", a100, "--target", "gptj_6b", "--workload", trace, "--format", "json").json
    assert row["requests"] == len(trace.read_text().splitlines()) - 1 and row["extrapolated"]

import pytest

from tests.cluster.slurm.conftest import slurm as slurm
from tests.cluster.slurm.test_jobs import TWO_NODES
from tests.helm.exam import serve_word
from tests.support.commands import manifest


@pytest.mark.helm
@pytest.mark.slurm
@pytest.mark.extended
def test_targets_are_scored_on_both_nodes_and_an_entry_that_kills_its_server_takes_no_other(slurm, data, tmp_path):
    words = ["+sweep=score", serve_word("sound"), serve_word("frail", dies_on="astronomy"), *TWO_NODES]
    words += ["score.entries=[mmlu:subject=astronomy,mmlu:subject=anatomy]", f"score.data_dir={data}"]
    result = slurm.helmeff("submit", *words, "slurm.interface=eth0", f"run_dir={tmp_path}", "--wait")
    assert result.code == 1 and "mmlu:subject=astronomy: its server died each time" in result.err, result.err
    targets = manifest(tmp_path)["targets"]
    assert {record["loads"][0]["nodes"][0] for record in targets.values()} == {"n1", "n2"}
    rows = slurm.helmeff("tradeoff", tmp_path, "--group", "mmlu", "--format", "json").json
    assert {(row["target"], row["score"], row["instances"]) for row in rows} == {("sound", 1, 10), ("frail", 1, 4)}

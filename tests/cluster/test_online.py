from tests.support import online_jobs
from tests.support.compare import assert_undisturbed
from tests.support.manifests import manifest
from tests.support.ranks import train


def test_two_pod_online_job_takes_its_judge_from_a_config_map(kube, volume, tmp_path):
    work = online_jobs.fill(tmp_path / "online")
    volume.upload(tmp_path, "online/model", "online/train.jsonl", "online/eval.jsonl")
    places = {
        "model": {"source": "pvc://work/online/model"},
        "data": {split: {"source": f"pvc://work/online/{split}.jsonl"} for split in ("train", "eval")},
        "workers": {"replicas": 2},
    }
    judge = {"python": {"function": "judges.py:by_ids", "configMap": "judges"}}
    kube("create", "configmap", "judges", f"--from-file={work / 'judges.py'}")
    kube.apply(manifest("online", **online_jobs.online(places, judge=judge)))

    status = kube.await_phase("online", "Succeeded", 300)["training"]

    here = train(work, tmp_path / "here", 1, **online_jobs.online({"zero": {"stage": 0}}))
    assert status["judgements"] == here.progress().judgements.to_json()
    assert status["evalMetrics"]["winRate"] == here.progress().eval_metrics.win_rate
    assert_undisturbed(volume.download("out/online", tmp_path), here, tolerance=1e-4)

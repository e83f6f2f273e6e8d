from dpojob_api.lifecycle.job_config import JobConfig
from tests.support.rendered import mounted, pod_of, render


def test_judges_config_map_is_mounted_where_the_trainer_looks_for_it():
    online = {"judge": {"python": {"function": "judges.py:score", "configMap": "mine"}}}
    job = JobConfig.model_validate_json(render(online=online)["ConfigMap"]["data"]["job.json"])
    file = job.path(job.spec.online.judge.python.location)
    assert file.name == "judges.py" and mounted(pod_of(online=online))[str(file.parent)] == {
        "configMap": {"name": "mine"}
    }


def test_judges_claim_is_mounted():
    for judge in ({"python": {"function": "pvc://code/a.py:f"}}, {"rewardModel": {"source": "pvc://code/reward"}}):
        assert "/mnt/pvc/code" in mounted(pod_of(online={"judge": judge}))


def test_judges_key_comes_from_its_secret():
    secret = {"name": "judge", "key": "token"}
    pod = pod_of(online={"judge": {"http": {"url": "http://judge/v1", "model": "wise", "apiKeySecret": secret}}})
    assert {"name": "DPOJOB_JUDGE_API_KEY", "valueFrom": {"secretKeyRef": secret}} in pod["containers"][0]["env"]

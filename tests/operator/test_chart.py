import re
import shutil

from tests.support.kube.client import CHART
from tests.support.kube.controlplane import ControlPlane
from tests.support.manifests import manifest

IMAGES = "--set=operator.image=operator:test,trainer.image=trainer:test"


def test_chart_upgrades_and_rolls_back_the_crd_keeps_it_on_uninstall_and_installs_again(tmp_path):
    older = shutil.copytree(CHART, tmp_path / "older")
    crd = older / "templates" / "crd.yaml"
    crd.write_text(crd.read_text().replace("name: Accuracy", "name: Older"))
    # As in the first release.
    deployment = older / "templates" / "deployment.yaml"
    deployment.write_text(re.sub(r"RollingUpdate\n.*", "Recreate", deployment.read_text()))
    with ControlPlane(tmp_path) as plane:
        kube = plane.admin

        def columns():
            return kube("get", "crd", "dpojobs.dpojob.dev", "-o", "jsonpath={..additionalPrinterColumns[*].name}")

        kube.helm("install", "dpojob", older, IMAGES)
        kube("wait", "--for=condition=Established", "crd/dpojobs.dpojob.dev")
        kube.apply(manifest())
        assert "Older" in columns()

        kube.helm("upgrade", "dpojob", CHART, IMAGES)
        assert "Accuracy" in columns()

        kube.helm("rollback", "dpojob")
        assert "Older" in columns()

        kube.helm("uninstall", "dpojob")
        assert kube("get", "deployments,dpojobs", "-o", "name") == "dpojob.dpojob.dev/job\n"

        kube.helm("install", "dpojob", CHART, IMAGES)
        assert len(kube.get("deployments,dpojobs")["items"]) == 2

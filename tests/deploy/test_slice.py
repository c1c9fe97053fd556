"""What the chart gives the hosts of a slice, to keep others out of their traffic."""

import base64

from tests.deploy.chart import example, helm_template, render

SLICE = example("values-tpu-slice")
NO_POLICY = {"networkPolicy": {"enabled": False}}


def pod(objects):
    return objects["StatefulSet", "tensoryard-executor"]["spec"]["template"]["spec"]


def test_the_hosts_share_a_secret_and_need_no_insecure_behind_the_policy():
    objects = render(SLICE)
    secret = objects["Secret", "tensoryard-executor-slice"]
    assert len(base64.b64decode(secret["data"]["secret"])) == 48
    (container,) = pod(objects)["containers"]
    volume = {"name": "slice", "secret": {"secretName": secret["metadata"]["name"]}}
    assert volume in pod(objects)["volumes"]
    (folder,) = [x["mountPath"] for x in container["volumeMounts"] if x["name"] == "slice"]
    wanted = {f"--slice-secret-file={folder}/secret", "--behind-network-policy"}
    assert wanted <= set(container["args"])
    assert "--insecure" not in container["args"]


def test_a_slice_with_no_policy_must_be_insecure():
    done = helm_template(SLICE | NO_POLICY)
    assert (done.returncode, "Set networkPolicy.enabled" in done.stderr) == (1, True)
    args = pod(render(SLICE | NO_POLICY | {"insecure": True}))["containers"][0]["args"]
    assert ("--insecure" in args, "--behind-network-policy" in args) == (True, False)
    assert ("Secret", "tensoryard-executor-slice") not in render(NO_POLICY)

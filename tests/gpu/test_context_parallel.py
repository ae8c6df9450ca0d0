import json
import os
import subprocess
import sys

from tunekit.kernels.target import target_at


def test_each_rank_sees_the_whole_sequence_under_a_patch_and_a_recording(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TUNEKIT_TABLE": "shipped"}
    commands = [[sys.executable, "-m", "tests.support.two_ranks", str(rank), tmp_path] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for output in outputs:
        errors = json.loads(output.splitlines()[-1])
        print(errors)
        assert max(errors["plain"], errors["record"], errors["patch"]) < 0.02
        if target_at(0).arch == "sm_90":  # the shipped table serves no other card
            assert errors["calls on kernels"] == 4  # both passes, over each of two shards of keys
        assert errors["own shard alone"] > 0.1

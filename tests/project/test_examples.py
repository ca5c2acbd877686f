import byzantine
import datasets
import four_sites
import numpy as np
import pytest
from support import ROOT, run_python


@pytest.mark.system
@pytest.mark.long
def test_two_parties_match_plaintext_averaging():
    lines = run_python(ROOT / "examples" / "two_party.py", "--rounds", 3).stdout.splitlines()
    encrypted, plaintext = (float(line.split()[1].rstrip("%")) for line in lines[-2:])
    assert plaintext > 85
    assert abs(encrypted - plaintext) <= 0.5


@pytest.mark.slow
def test_four_sites_match_plaintext_averaging_with_a_site_down(capsys):
    encrypted, plaintext = four_sites.main(["--rounds", "3"])
    assert plaintext > 80
    assert abs(encrypted - plaintext) <= 0.5
    assert "3 sites" in capsys.readouterr().out


@pytest.fixture(scope="module")
def digits():
    return datasets.digits()


@pytest.mark.parametrize("attack", ["sign-flip", pytest.param("gaussian", marks=pytest.mark.long)])
@pytest.mark.slow
def test_robust_rules_learn_where_the_mean_fails(digits, attack):
    def final(rule):
        return list(byzantine.train(digits, rule, attack, 100, 0.3, plaintext=True))[-1]

    assert np.nan_to_num(final("mean")) < 35
    assert min(final("multi-krum"), final("geometric-median")) >= 85


@pytest.mark.slow
def test_the_encrypted_run_follows_the_plaintext_one_and_is_drawn(digits, tmp_path):
    picture = tmp_path / "curve.png"
    curves = byzantine.main(["--rounds", "5", "--attack", "alie", "--output", str(picture)])
    for rule, curve in curves.items():
        assert curve == pytest.approx(
            list(byzantine.train(digits, rule, "alie", 5, 0.3, plaintext=True)), abs=1
        )
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.system
# Training in bfloat16 takes minutes on a processor that has no instructions for it.
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_lora_ends_with_an_adapter_that_loads_and_a_lower_loss(tmp_path, dtype):
    import lora  # PEFT takes seconds to import
    from safetensors.torch import load_file

    line = f"--rounds 1 --steps 1 --dtype {dtype} --output".split()
    before, after = lora.main([*line, str(tmp_path)])
    assert after < before - 0.05
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert {str(tensor.dtype) for tensor in saved.values()} == {f"torch.{dtype}"}


@pytest.mark.system
@pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal order"
)
@pytest.mark.long
def test_opacus_modules_go_straight_into_the_site_api():
    import patient_privacy

    models, epsilons, accuracy = patient_privacy.main()
    assert {type(model).__name__ for model in models} == {"GradSampleModule"}
    assert all(model._module.weight.equal(models[0]._module.weight) for model in models)
    assert all(2.9 < epsilon <= 3 for epsilon in epsilons)
    assert accuracy > 0.7

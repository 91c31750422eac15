import pytest
import random_exact_programs
import random_programs

WAYS = random_programs.WAYS
# Beyond the first 30, seeds that once found a fault.
SEEDS = [*range(30), 70, 92, 112, 161, 205, 1134]


@pytest.mark.parametrize("seed", SEEDS)
def test_program_means_what_it_does_in_eager_python(seed):
    verdict, details = random_programs.check(seed, [WAYS[seed % len(WAYS)]])
    assert verdict == "right", f"{details}\n{random_programs.Writer(seed).program()}"


def test_a_wrong_answer_would_be_noticed(monkeypatch):
    monkeypatch.setattr(random_programs, "cond_dispatch", lambda f: lambda x, y, n: f(y, x, n))
    assert random_programs.check(1, ["direct"])[0] == "wrong"


@pytest.mark.parametrize("seed", range(15))
def test_exact_program_means_what_it_does_in_eager_python(seed):
    verdict, details = random_exact_programs.check(seed, [WAYS[seed % len(WAYS)]])
    assert verdict == "right", f"{details}\n{random_exact_programs.Writer(seed).program()}"

import pytest
import torch

from featmem.learn.calibration import Calibration


def test_the_temperature_that_made_the_labels_is_recovered():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 4, generator=generator)
    targets = torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]
    assert Calibration.fit(4 * logits, targets).slope == pytest.approx(0.25, rel=0.06)


def test_each_findings_offset_is_recovered_from_its_known_labels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8000, 2, generator=generator)
    chances = (2 * logits + torch.tensor([-2.0, 1.0])).sigmoid()
    targets = torch.bernoulli(chances, generator=generator).long()
    targets[::2, 1] = -1
    calibration = Calibration.fit(logits, targets)
    assert calibration.slope == pytest.approx(2, rel=0.06)
    assert calibration.offsets.tolist() == pytest.approx([-2, 1], abs=0.15)


def test_few_records_move_the_probabilities_little():
    logits = torch.tensor([[2.0, 0.0], [0.0, 2.0]])
    assert 1 < Calibration.fit(logits, torch.tensor([0, 1])).slope < 2
    assert Calibration.fit(logits[:0], torch.zeros(0, dtype=torch.long)).slope == 1

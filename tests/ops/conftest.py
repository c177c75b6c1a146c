import pytest
import torch

from .memory import poison


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def stop_after_cuda_fault(request):
    """A faulting kernel ruins the CUDA context, so every later test would fail for its reason."""
    yield
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            request.session.shouldstop = f"CUDA fault in {request.node.nodeid}"
            raise


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Poison what the ops allocate: recycled memory often holds the right answer from an earlier call."""
    allocate = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: poison(allocate(*args, **kwargs)))

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that spin are many times slower on cores that ranks share."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

import pytest
import torch

from tests.training.cohorts import write_cohort
from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.labels import LabelMap
from wsikit.interface.progress import SILENT
from wsikit.training.preparation import plan_job
from wsikit.training.settings import Settings


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Tiny networks gain nothing from threads, which fight each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """48 images of 64 px: stroma and tumor, from 4 patients."""
    return write_cohort(tmp_path_factory.mktemp("cohort"), per_patient=6)


@pytest.fixture(scope="session")
def job_for(table, tiny_model):
    def plan(data=table, **settings):
        chosen = Settings(**{"model": str(tiny_model.folder)} | settings)
        return plan_job(load_cohort([data]), chosen, "test", LabelMap(), SILENT)

    return plan

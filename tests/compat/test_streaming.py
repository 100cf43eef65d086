import threading

from composer_ext.compat.streaming import RankStreamingDataset
from tests.train.data.loaders import numbered_mds, numbers


def test_a_rank_of_the_second_node_reads_from_the_second_half(tmp_path):
    dataset = RankStreamingDataset(local=str(numbered_mds(tmp_path, 40)), batch_size=1)
    dataset.take_share(nodes=2, ranks_per_node=2, rank=3)
    assert len(dataset) == 10
    assert numbers(row["tokens"].tolist() for _, row in dataset) == list(range(21, 40, 2))


def test_the_threads_of_an_unfinished_epoch_can_be_stopped(tmp_path):
    dataset = RankStreamingDataset(local=str(numbered_mds(tmp_path, 40)), batch_size=1)
    next(iter(dataset))
    dataset.stop_threads()
    ending = threading.Thread(target=dataset._executor.shutdown, daemon=True)
    ending.start()
    ending.join(30)
    assert not ending.is_alive()

import torch
from small_models import bert, padding_mask, tokens

from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.search.stream import stream_of
from ceiling_scout.optimizer.search.trials import Trials
from ceiling_scout.optimizer.verify.snapshot import preserved


def test_no_graph_is_built_once_a_trial_is_warm():
    """`unpad` gives up only when its padding has been read three times."""
    model, batch = bert(torch.float32), {"input_ids": tokens(), "attention_mask": padding_mask()}
    step = torch.no_grad()(lambda: model(**batch).last_hidden_state)
    forward = RemediedForward(model, ["unpad"], strict=True)
    forward.notices.is_quiet = True
    with preserved(model, None) as snapshot:
        trials = Trials(model, stream_of(step, None), [], snapshot)
        trials.warm_up(forward)
        builds = forward.rewriter.builds
        for _ in range(10):
            trials.run(forward)
    assert forward.rewriter.builds == builds == 3  # the packed layers, the pooler, and the padded graph

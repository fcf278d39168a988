from test.support.ranks import CONTEXT, PRELOADED

CONTEXT.set_forkserver_preload([*PRELOADED, "torchdelta.lightning", "torchdelta.accelerate"])

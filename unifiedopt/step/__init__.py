"""One optimizer step: what it computes, the state it keeps, and the plan that replays it."""

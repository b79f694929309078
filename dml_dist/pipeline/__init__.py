"""One call, for every loss and miner: agree, place, enqueue, evaluate, add up. step.py has the outline."""

"""What a request asks of the sampler beyond temperature and filters: bias, penalties, logprobs and grammars."""

from ..run.cpu import use_direct_exchange

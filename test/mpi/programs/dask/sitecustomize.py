"""Dask finds its own address by naming a public one. This has it name the loopback address."""

from distributed import utils  # type: ignore[import-not-found]

utils.get_ip.__defaults__ = ("127.0.0.1", 80)
utils.get_ipv6.__wrapped__.__defaults__ = ("::1", 80)

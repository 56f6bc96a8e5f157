"""Engines that span processes. mpi4py and Ray are imported only when one of them starts."""

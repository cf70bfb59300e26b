//! Starts ranks, or finds them under mpirun and Slurm, and joins them in an ebbtide communicator.

//! Recognises the program that started this process from the variables it sets.

use std::fmt;

use crate::Error;

/// What a launcher says about this process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// Such as `Open MPI` or `Slurm`.
    pub name: &'static str,
    /// This process's rank.
    pub rank: usize,
    /// The number of processes started.
    pub world: usize,
    pub(crate) starts_mpi: bool,
}

/// Name, rank variable, size variable, and whether MPI can start under it.
///
/// Slurm is last, since the others also run inside its jobs. Its size is the step's: a batch
/// script has `SLURM_PROCID` and `SLURM_NTASKS` too, and is no rank.
const KNOWN: [(&str, &str, &str, bool); 4] = [
    ("torchrun", "RANK", "WORLD_SIZE", false),
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", true),
    ("MPICH", "PMI_RANK", "PMI_SIZE", true),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", true),
];

impl Launcher {
    /// The launcher that started this process, if any.
    pub fn detect() -> Result<Option<Self>, Error> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        // Scripts often export RANK and WORLD_SIZE under MPI too; only torchrun sets a run id.
        let under_torchrun = variable("TORCHELASTIC_RUN_ID").is_some();
        let (torchrun, others) = KNOWN.split_at(1);
        let order = if under_torchrun { [torchrun, others] } else { [others, torchrun] };
        for &(name, rank_key, world_key, starts_mpi) in order.into_iter().flatten() {
            let (Some(rank), Some(world)) = (variable(rank_key), variable(world_key)) else {
                continue;
            };
            return match (rank.trim().parse(), world.trim().parse()) {
                (Ok(rank), Ok(world)) if rank < world => {
                    Ok(Some(Self { name, rank, world, starts_mpi }))
                }
                _ => Err(Error::Usage(format!(
                    "{rank_key}={rank:?} and {world_key}={world:?} are not a rank and a size"
                ))),
            };
        }
        Ok(None)
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (rank {} of {})", self.name, self.rank, self.world)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Result<Option<String>, Error> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Ok(Launcher::from_variables(lookup)?.map(|launcher| launcher.to_string()))
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        assert_eq!(detect("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap(), None);
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
        for (inner, expected) in [
            ("", "Slurm (rank 1 of 2)"),
            ("RANK=1 WORLD_SIZE=2", "Slurm (rank 1 of 2)"),
            ("PMI_RANK=2 PMI_SIZE=4", "MPICH (rank 2 of 4)"),
            ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", "Open MPI (rank 5 of 8)"),
            ("RANK=3 WORLD_SIZE=16 TORCHELASTIC_RUN_ID=a", "torchrun (rank 3 of 16)"),
        ] {
            assert_eq!(detect(&format!("{slurm} {inner}")).unwrap().unwrap(), expected);
        }
    }

    #[test]
    fn a_rank_outside_its_world_is_refused() {
        let error = detect("PMI_RANK=4 PMI_SIZE=4").unwrap_err();
        assert!(error.to_string().contains("PMI_RANK"), "{error}");
    }
}

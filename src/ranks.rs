//! What a launcher such as `mpirun`, `torchrun` or `srun` tells each process of its place in a job.

use crate::environment::variable;

/// The variables that give a rank's number, and how many there are. A launcher that runs inside
/// another's job comes first.
const NUMBERS: [(&str, &str); 7] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("PALS_RANKID", "PALS_NRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// With one of these, MPI's start-up joins the launcher's job, which a process can do only once.
const MPI_JOB: [&str; 4] = [
    "PMIX_RANK",
    "PMI_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PALS_RANKID",
];
const TORCH_JOB: &str = "TORCHELASTIC_RUN_ID";

/// Together they tell one job from the next.
const JOB_NAMES: [&str; 5] = [
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "FLUX_JOB_ID",
    "PMIX_NAMESPACE",
    TORCH_JOB,
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rank {
    /// Counted from 0.
    pub index: usize,
    pub count: usize,
}

impl Rank {
    /// Of regtest itself.
    pub fn own() -> Option<Self> {
        NUMBERS
            .iter()
            .find_map(|&names| Self::read(names, variable))
    }

    /// Of a process in a trial, whose variables `given` gives. What it has from regtest does not count.
    pub fn of(given: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let mut not_inherited = NUMBERS
            .iter()
            .filter(|(index, _)| given(index) != variable(index));
        not_inherited.find_map(|&names| Self::read(names, &given))
    }

    fn read((index, count): (&str, &str), given: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| given(name)?.parse().ok();
        let (index, count) = number(index).zip(number(count))?;
        (index < count).then_some(Self { index, count })
    }
}

pub fn is_in_mpi_job() -> bool {
    MPI_JOB.into_iter().any(|name| variable(name).is_some())
}

pub fn is_in_torch_job() -> bool {
    variable(TORCH_JOB).is_some()
}

/// Of the job that regtest itself runs in, if its launcher gives one.
pub fn job_name() -> Option<String> {
    let parts = JOB_NAMES.into_iter().filter_map(variable);
    parts.reduce(|name, part| format!("{name}.{part}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(variables: &[(&str, &str)]) -> Option<usize> {
        let given = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.into());
        Some(Rank::of(given)?.index)
    }

    #[test]
    fn a_rank_needs_its_count_and_the_inner_launcher_wins() {
        assert_eq!(rank(&[("RANK", "1")]), None);
        assert_eq!(rank(&[("RANK", "gold"), ("WORLD_SIZE", "2")]), None);
        let slurm = [("SLURM_PROCID", "7"), ("SLURM_STEP_NUM_TASKS", "8")];
        assert_eq!(rank(&slurm), Some(7));
        assert_eq!(
            rank(&[slurm[0], slurm[1], ("PMI_RANK", "2"), ("PMI_SIZE", "4")]),
            Some(2)
        );
    }
}

//! How far a trial has come.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The loader has not reached regtest's own code yet.
    #[default]
    Starting,
    Loading,
    Calling,
    Reloading,
    /// Every call has returned.
    Called,
    Working(Phase),
    /// regtest itself has called `exit`.
    Exiting,
}

/// GPU work after the call test.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    Storm,
    Multistream,
    Handshake,
    Cooperative,
    Spans,
}

impl Phase {
    pub const ALL: [Phase; 5] = [
        Phase::Storm,
        Phase::Multistream,
        Phase::Handshake,
        Phase::Cooperative,
        Phase::Spans,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Phase::Storm => "storm",
            Phase::Multistream => "multistream",
            Phase::Handshake => "handshake",
            Phase::Cooperative => "cooperative",
            Phase::Spans => "spans",
        }
    }
}

impl Stage {
    /// The journal stores a stage as its position here.
    pub(super) fn all() -> impl Iterator<Item = Stage> {
        use Stage::*;
        [Starting, Loading, Calling, Reloading, Called, Exiting]
            .into_iter()
            .chain(Phase::ALL.map(Working))
    }
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Stage::Starting => write!(f, "before main, in a preloaded library"),
            Stage::Loading => write!(f, "while loading the libraries"),
            Stage::Calling => write!(f, "outside any call"),
            Stage::Reloading => write!(f, "while closing and reopening the libraries"),
            Stage::Called => write!(f, "after the calls"),
            Stage::Working(phase) => write!(f, "in the {} phase", phase.name()),
            Stage::Exiting => write!(f, "at exit"),
        }
    }
}

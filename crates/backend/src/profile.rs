//! Where a back end's time went.

use std::fmt;

/// What a back end was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// One input times some matrices.
    Product {
        /// The rows of all the matrices.
        rows: usize,
        /// The columns of each.
        columns: usize,
        /// The weights that were read.
        bytes: usize,
    },
    /// Anything else, by name.
    Other(&'static str),
}

impl From<&'static str> for Operation {
    fn from(name: &'static str) -> Self {
        Self::Other(name)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product { rows, columns, .. } => write!(f, "product, {rows} x {columns}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

/// One operation, as it ran on one thread.
#[derive(Clone, Debug)]
pub struct TimedOperation {
    /// What it was.
    pub operation: Operation,
    /// Its whole time. What its jobs do not account for cannot be shared among threads.
    pub seconds: f64,
    /// The parts that can.
    pub jobs: Vec<TimedJob>,
}

/// Work that threads share, and that ends in a barrier: all wait until the last has finished.
#[derive(Clone, Copy, Debug)]
pub struct TimedJob {
    /// Its time on one thread.
    pub seconds: f64,
    /// How many pieces it can be cut into, and so the most threads that it can occupy.
    pub pieces: usize,
}

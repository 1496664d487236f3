//! Finds GPU runtimes at run time and binds their entry points. Nothing is linked.
//!
//! Resolving calls nothing in a runtime: a process has only one first call, and it belongs to the
//! caller. For the same reason there is no global state here, since a lazy loader would serialise
//! the very calls that are to be tested.
//!
//! ```no_run
//! use regtest_fwd::{OpenMode, Role, Runtime};
//!
//! // SAFETY: we trust the installed HIP, whose `hipInit` takes one integer.
//! let status = unsafe {
//!     let hip = Runtime::resolve(Role::Hip, None, OpenMode::default())?;
//!     hip.function("hipInit")?.call(&Default::default())
//! };
//! # Ok::<(), regtest_fwd::Error>(())
//! ```

pub mod gpu;

mod error;
mod install;
mod library;
mod mode;
mod role;
mod runtime;
mod search;

pub use error::{Attempt, Error};
pub use install::Install;
pub use library::{Arguments, Function, Library, MAX_ARGUMENTS};
pub use mode::{OpenMode, Scope};
pub use role::Role;
pub use runtime::Runtime;
pub use search::Search;

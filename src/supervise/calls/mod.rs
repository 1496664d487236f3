//! The system calls that are sites: those on files, and those by which Python says where it is.

mod files;
mod names;
mod python;

pub use files::{FileUse, Folders};
pub use names::{KnownWords, is_name_of};
pub use python::{MOST_VISITS_TO_A_LINE, Message, PYTHON_MODULE, PythonHooks};

use crate::scenario::Address;

/// What a thread is about to do.
pub enum SystemCall {
    File(FileUse),
    /// It reads or writes the pipe with this name.
    Pipe {
        name: String,
        is_write: bool,
    },
    Python(Message),
}

impl SystemCall {
    pub fn can_be_held(&self) -> bool {
        matches!(self, Self::File(_) | Self::Python(Message::Point(_)))
    }

    pub fn is_at(&self, address: Address) -> bool {
        match (self, address) {
            (Self::File(file), Address::Call(call, pattern)) => {
                file.request.call == call && is_name_of(pattern, &file.name)
            }
            (Self::Python(Message::Point(place)), _) => place.address() == address,
            _ => false,
        }
    }
}

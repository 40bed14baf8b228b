//! The health check. [`run`] gathers [`evidence`], [`judge`] turns it into a verdict without any
//! I/O, and [`records`] keeps what the next check needs. A false drain is the worst outcome, so
//! whatever is in doubt is untested.

pub mod compare;
pub mod evidence;
pub mod judge;
pub mod probe;
pub mod process;
pub mod publish;
pub mod reading;
pub mod records;
pub mod report;
pub mod run;
pub mod settings;
pub mod subject;

//! The health check. [`run`] gathers [`evidence`], [`judge`] turns it into a verdict without any
//! I/O, and [`records`] keeps the node's state. A verdict is that state and not the news: a fault
//! stands until it is known to be gone. Whatever is in doubt is untested.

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

//! What one check stores for later checks and for placement.

pub mod baseline;
pub mod carry;
pub mod learn;
pub mod ledger;
pub mod results;

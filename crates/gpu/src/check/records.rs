//! What one check stores for later checks and for placement.

pub mod baseline;
pub mod fleet_baseline;
pub mod health;
pub mod results;
pub mod unfinished;
pub mod weak_links;

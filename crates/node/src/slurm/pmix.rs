//! The releases of the PMIx library to which the plugin publishes locality.
//!
//! It stores the data in slurmstepd's PMIx server with `PMIx_Store_internal`.

/// The first release whose clients are known to read what is stored in that way.
pub const OLDEST: &str = "4.2";

/// The release in what `PMIx_Get_version` returns, such as `OpenPMIx 4.2.2rc2 (PMIx Standard: 4.2)`.
/// A final release may still call itself a candidate, as that one does.
pub fn release(version: &str) -> &str {
    let mut numbers = version.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    numbers.find(|number| !number.is_empty()).unwrap_or(version)
}

/// Whether locality is published to a release.
pub fn takes_locality(release: &str) -> bool {
    let numbers =
        |text: &str| text.split('.').map_while(|it| it.parse().ok()).collect::<Vec<u32>>();
    numbers(release) >= numbers(OLDEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        for version in ["OpenPMIx 4.2.0", "OpenPMIx 4.10.1rc1", "6.1.0", "OpenPMIx 10.0.0"] {
            assert!(takes_locality(release(version)), "{version}");
        }
        for version in ["OpenPMIx 4.1.3 (PMIx Standard: 4.2)", "3.2.5a1", "unknown"] {
            assert!(!takes_locality(release(version)), "{version}");
        }
    }
}

//! Corrected errors and ports' errors count by their rise in the last hour.

use crate::machines::Nvidia;
use crate::support::reason;

const DAY: u32 = 86_400;

#[test]
fn a_long_gap_is_averaged_and_a_short_one_never_extrapolated() {
    // Each look has its seconds since the boot, the count, and whether it warns.
    for looks in [
        &[(DAY, 0, false), (31 * DAY, 50, false)][..],
        &[(30 * DAY, 20_000, false)],
        &[(30 * DAY, 50_000, true)],
        &[(DAY, 0, false), (DAY + 10, 49, false), (DAY + 20, 50, true), (DAY + 30, 50, true)],
        &[
            (DAY, 0, false),
            (DAY + 600, 900, true),
            (DAY + 1800, 900, true),
            (DAY + 4300, 900, false),
        ],
        // The driver was loaded anew.
        &[(DAY, 0, false), (DAY + 400, 40, false), (DAY + 800, 15, true)],
    ] {
        let node = Nvidia::dgx1(&[]);
        for &(time, count, warns) in looks {
            node.uptime(time).nvml.set(1, "ecc_corrected", count);
            assert_eq!(
                node.look(""),
                if warns { "warn errors[1]" } else { "pass" },
                "{time} of {looks:?}"
            );
        }
    }
}

#[test]
fn a_port_whose_errors_climb_warns_until_an_hour_has_passed() {
    for counter in ["symbol_error", "port_rcv_errors", "link_downed"] {
        let node = Nvidia::dgx1(&[]);
        let look =
            |time, count| node.uptime(time).port(1, &format!("counters/{counter}"), count).look("");
        node.ports_up();
        assert_eq!([look(DAY, "700"), look(DAY + 400, "702")], ["pass"; 2]);
        assert_eq!([look(DAY + 800, "900"), look(DAY + 900, "900")], ["warn network[]"; 2]);
        let said = reason(&node.check("--gpus 0 --fail port-errors,port-flaps").exits(1));
        assert!(
            said.contains("(mlx5_1:1)") && said.ends_with(&format!("{counter} +200")),
            "{said}"
        );
        assert_eq!(look(DAY + 5000, "900"), "pass");
    }
}

//! The health check under systemd, with the simulator for the GPUs.

use crate::guest::{Guest, pci};
use crate::machine::await_that;

#[test]
fn a_fault_drains_the_node_and_a_pass_resumes_it() {
    let Some(guest) = Guest::take() else { return };
    guest.configure("prolog=drain backend=sim faults=/etc/slurm/drill.%n deadline=300");
    guest.root("echo corrupt:0-1 >/etc/slurm/drill.g1");
    let refused = guest.run("alice", "srun --gpus=8 echo ran");
    assert!(refused.code != Some(0) && refused.stdout.is_empty(), "{refused:?}");
    let reason = guest.drained().unwrap();
    let link = format!("link {}-{} (GPU 0-1)", pci(0), pci(1));
    assert!(
        reason.starts_with(&format!("topobind: simulated: {link} delivered wrong")),
        "{reason}"
    );

    guest.await_no_jobs();
    guest.root("rm /etc/slurm/drill.g1");
    guest
        .run("root", "topobind check --drain --backend sim --deadline 300")
        .exits(0)
        .says("the node is resumed");
    assert_eq!(guest.run("bob", "srun --gpus=8 echo ran").exits(0).stdout, "ran\n");
    assert_eq!(guest.drained(), None);
    assert!(guest.logged().last().unwrap().ends_with("verified on GPU 0-7"));
}

/// The limit is real here: slurmd and its prolog are in a memory cgroup of that size.
#[test]
fn a_memspeclimit_without_room_for_the_check_is_an_error_and_harms_no_job() {
    let Some(guest) = Guest::take() else { return };
    guest.configure("prolog=drain backend=sim deadline=300");
    guest.root("sed -i 's/RealMemory=1600/& MemSpecLimit=200/' /etc/slurm/slurm.conf");
    guest.restart_slurm();
    let limit = guest.root("cat /sys/fs/cgroup/system.slice/slurmd.service/memory.max");
    assert_eq!(limit.trim(), (200 << 20).to_string());

    let doctor = guest.run("root", "topobind doctor").exits(1).stdout;
    assert!(doctor.contains("beside slurmd, and MemSpecLimit=200"), "{doctor}");
    assert_eq!(guest.run("alice", "srun --gpus=2 echo ran").exits(0).stdout, "ran\n");
    let line = guest.logged().pop().unwrap();
    assert!(line.contains("untested: ") && line.contains("MemSpecLimit=200"), "{line}");
    assert_eq!(guest.drained(), None);
}

/// The simulator moves the data. The errors, their counters and the kernel's log are real.
#[test]
fn pcie_errors_during_a_job_drain_the_node_until_an_administrator_resumes_it() {
    for (gpu, error, sign, counter) in
        [(0, "POISON_TLP", "Non-Fatal", "non-fatal +1"), (2, "MALF_TLP", "(Fatal)", "fatal +1")]
    {
        let Some(guest) = Guest::take() else { return };
        guest.root(
            r#"printf '#!/bin/sh\nexec /usr/bin/topobind "$@" --sysroot /proc/1/root\n' |
                install /dev/stdin /usr/local/bin/topobind"#,
        );
        guest.configure(
            "prolog=drain epilog=drain backend=sim deadline=300 program=/usr/local/bin/topobind",
        );
        let job = guest.allocate("alice", "--gpus=8");
        guest.run("alice", &format!("srun --jobid={job} true")).exits(0);
        // Only the kernel's own records count.
        guest.root(&format!(
            "echo '<3>amdgpu {}: amdgpu: GPU Recovery Failed: -5' >/dev/kmsg",
            pci(5)
        ));
        guest.inject(&format!("gpu{gpu}"), error);
        await_that("the kernel has the error", || guest.root("dmesg").contains(sign));
        guest.root(&format!("scancel {job}"));
        guest.await_no_jobs();

        let reason = guest.drained().unwrap_or_else(|| panic!("{:?}", guest.logged()));
        let start =
            format!("{} (GPU {gpu}) after job {job} has uncorrectable errors: AER", pci(gpu));
        assert!(reason.contains(&start) && reason.ends_with(counter), "{reason}");
        let again = guest.run("root", "topobind check --site --drain").exits(1).stdout;
        assert!(again.contains(counter) && !again.contains("Recovery"), "{again}");
        assert!(guest.drained().is_some());
    }
}

#[test]
fn a_host_sweeps_pages_are_bound_to_their_numa_nodes() {
    let Some(guest) = Guest::take() else { return };
    // Each bound mapping's node, and the nodes that hold its pages.
    let policies = guest.root(
        r#"echo '1 1 (C1->C2->C3)' >sweep.cfg
         topobind sweep sweep.cfg --size 8M --iterations 1000000 >/dev/null &
         bound() {
           awk '$2 ~ /^bind/ && / N[0-9]=/ {
             sub(/.*:/, "", $2); line = "bind:" $2
             for (i = 3; i <= NF; i++) if ($i ~ /^N[0-9]=/) line = line " " substr($i, 1, 3)
             print line
           }' /proc/$!/numa_maps | sort -u
         }
         for _ in $(seq 60); do [ "$(bound | wc -l)" -lt 2 ] || break; sleep 1; done
         bound
         kill -9 $!"#,
    );
    assert_eq!(policies, "bind:1 N1=\nbind:3 N3=\n");
}

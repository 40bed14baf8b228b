//! The ways in which one map or layout gets written, pasted and saved.

use topobind::pmix_map::listing::{parse_nodes, parse_rank_lists};
use topobind::pmix_map::readers::Spelling;
use topobind::pmix_map::{Dialect, ProcessMap, parse_task_counts};

use crate::layouts::dealt;
use crate::{parse, printed};

const LAYOUT: [u32; 6] = [0, 1, 2, 0, 1, 2];

#[test]
fn dialect_blanks_case_quotes_and_names_change_nothing() {
    for text in [
        "(vector,(0,3,1),(0,3,1))",
        "(vector,[(0,3,1)]x2)",
        "(vector,0,1,2,0,(1,2,1))",
        "(vector,[[0]x1,(1,2,1)]x2)",
        "(vector,(00,03,01),(0,3,1))",
        "[[0,3,1,2]]",
        "{\"map\": [[0,3,1,1],\n [0,3,1,1]], \"version\": 1}",
        " ( Vector , ( 0 , 3 , 1 ) ,\r\n\t[ (0,3,1) , ] X 1 , )\r\n",
        "(vector,\u{a0}(0,3,1),(0,3,1)),",
        "\u{feff}'(VECTOR,(0,3,1),(0,3,1))'\n",
        "\"(vector,(0,3,1),(0,3,1))\"",
        "SLURM_PMIX_MAPPING_SERV=(vector,(0,3,1),(0,3,1))",
        "3: PMI_process_mapping = '(vector,(0,3,1),(0,3,1))'",
        "declare -x MAP=\"[[0,3,1,2]]\"",
        "'PMIX_ANL_MAP=(vector,(0,3,1),(0,3,1))'",
        "[2026-01-05T10:00:00.123] [7.0] debug: mapping=(vector,(0,3,1),(0,3,1))",
        "cmd=info-getjobattr-response;found=TRUE;value=(vector,(0,3,1),(0,3,1));",
    ] {
        assert_eq!(parse(text, None).to_nodes(), LAYOUT, "{text}");
    }
}

#[test]
fn a_map_is_found_wherever_it_stands_in_a_log() {
    let map = "(vector,(0,3,1),(0,3,1))";
    for (text, written) in [
        (format!("--pmi-process-mapping {map}"), map),
        (format!("--pmi-kvsname kvs_7_0 --pmi-process-mapping {map} --global-core-map 0,1,3"), map),
        (format!("[proxy:0:1@n2] (pid 7, rank 0) key=[mapping] value=[{map}] rc=0\ndone"), map),
        (format!("0: got {map}.\n1: got {map}.\n"), map),
        (format!(r#"{{"level": "debug", "msg": "the map is {map}"}}"#), map),
        ("[[4711,1],0] 0.03s: flux-shell[0]: taskmap [[0,3,1,2]] (cyclic)".into(), "[[0,3,1,2]]"),
    ] {
        assert_eq!(parse(&text, None).to_nodes(), LAYOUT, "{text}");
        assert_eq!(Spelling::new(&text, None, 3).unwrap().text(), written);
    }
    assert_eq!(printed(&["unpack", "-"], "--pmi-process-mapping (vector,(0,2,1)) -n 2"), "0 1");
}

#[test]
fn the_host_files_of_hydra_and_open_mpi_are_filled_in_their_order() {
    for text in [
        "west:2\neast\nnorth:3\n",
        "# rack 4\r\nwest:2 ifhn=west-ib\r\neast:1\r\nnorth:3 binding=user:0,1,2 # last\r\n",
        "west:2,east,north:3",
        "west slots=2\neast slots=1 max_slots=4\nlogin slots=0\nme@north slots = 3\n",
        "west max_slots=2\neast max-slots=4 slots=1\nlogin max_slots=0\nnorth slots_max = 3\n",
    ] {
        let listing = parse_nodes(text, None).unwrap();
        assert_eq!(listing.map.to_nodes(), [0, 0, 1, 2, 2, 2], "{text}");
        assert_eq!(listing.hosts.unwrap(), ["west", "east", "north"]);
    }
    assert_eq!(printed(&["pack"], "a:4\nb:1\na:1\n"), "(vector,(0,1,4),(1,1,1),(0,1,1))");
    assert_eq!(printed(&["pack", "--hosts", "a,b"], "b:2\na:1\n"), "(vector,(1,1,2),(0,1,1))");
}

#[test]
fn the_hosts_of_a_rank_file_are_numbered_by_their_lowest_ranks() {
    for text in [
        "rank 0=west slot=0\nrank 1=east slot=0\nrank 2=west slot=1\nrank 3=north slot=0\n",
        "# solver\r\nrank 3=north slot=1:0-2,4\r\n\r\nrank 1 = me@east\tslot = 0:*\r\n\
         Rank 2=west slots=4-7 # last\r\nrank 0=west",
    ] {
        let listing = parse_nodes(text, None).unwrap();
        assert_eq!(listing.map.to_nodes(), [0, 1, 0, 2], "{text}");
        assert_eq!(listing.hosts.unwrap(), ["west", "east", "north"]);
    }
    let swapped = "(vector,(1,1,2),(0,1,1))";
    assert_eq!(printed(&["pack"], "rank 0=+n1 slot=0\nrank 1=+N1 slot=1\nrank 2=+n0\n"), swapped);
    assert_eq!(printed(&["pack", "--hosts", "a,b"], "rank 0=b\nrank 1=b\nrank 2=a\n"), swapped);
    assert_eq!(printed(&["pack"], "rank slots=2\nrank1 slots=2\n"), "(vector,(0,2,2))");
}

#[test]
fn nothing_at_all_means_unknown() {
    for text in
        ["", " \n", "''", "PMI_process_mapping=", "MAP=\"\"", "[]", "{\"version\":1,\"map\":[ ]}"]
    {
        assert_eq!(ProcessMap::parse(text, Some(4)), Ok(None), "{text}");
    }
}

#[test]
fn a_layout_may_be_listed_in_many_ways() {
    for text in [
        "0 1 2 0 1 2",
        "0,1,2,\r\n\r\n0,\t1,2,\r\n",
        "[0, 1, 2, 0, 1, 2]",
        "# hosts\nn8\nn9\nn10 # the last\nn8\nn9\nn10\n",
        "n[8-10]\nn[8-10]",
        "n[8-10] # one round\rn[8-10]\r",
        "\"n8\",\"n9\",\"n10\",n8*1,n[9,10]",
        " 3: a\n 1: b\n 0: a\n 5: c\n 2: c\n 4: b\n",
    ] {
        assert_eq!(parse_nodes(text, None).unwrap().map.to_nodes(), LAYOUT, "{text}");
    }
    assert_eq!(parse_nodes("b*2 n[1-2]*2 a", None).unwrap().map.to_nodes(), [1, 1, 2, 2, 3, 3, 0]);
    for text in ["0,3;1,4;2,5", "0 3\r\n\r\n1 4\r\n2 5\r\n", "'0, 3;\n1, 4; 2, 5;'"] {
        assert_eq!(parse_rank_lists(text).unwrap().to_nodes(), LAYOUT, "{text}");
    }
    assert_eq!(parse_rank_lists(";2;;0-1").unwrap().to_nodes(), [3, 3, 1]);
}

#[test]
fn files_saved_by_windows_are_read() {
    let utf16 = |text: &str| {
        Vec::from_iter(format!("\u{feff}{text}\r\n").encode_utf16().flat_map(u16::to_le_bytes))
    };
    assert_eq!(printed(&["unpack", "-"], utf16("(vector,(0,2,1))")), "0 1");
    assert_eq!(printed(&["pack"], utf16("a\r\nb")), "(vector,(0,2,1))");
    assert_eq!(printed(&["pack"], "\u{feff}0\r\n1\r\n"), "(vector,(0,2,1))");
}

#[test]
fn task_counts_are_read_as_slurm_writes_them() {
    assert_eq!(parse_task_counts("2(x3),1,4(x2)\n").unwrap(), [2, 2, 2, 1, 4, 4]);
    for (text, column) in
        [("", 1), ("2(3)", 3), ("2(x0)", 4), ("2(x3", 5), ("2 1", 3), ("1,1(x2097152)", 3)]
    {
        assert_eq!(parse_task_counts(text).unwrap_err().column(), column, "{text}");
    }
}

#[test]
fn the_mpich_dialect_folds_rounds_of_several_blocks() {
    let mpich = |layout: &[u32]| {
        ProcessMap::from_nodes(layout).unwrap().display(Dialect::Mpich).to_string()
    };
    assert_eq!(mpich(&[2, 1, 0, 5].repeat(100)), "(vector,[2,1,0,5]x100)");
    assert_eq!(mpich(&dealt(&[9, 9, 5], 1)), "(vector,[(0,3,1)]x5,[(0,2,1)]x4)");
    assert_eq!(mpich(&[0, 0, 1, 1, 1].repeat(50)), "(vector,[(0,1,2),(1,1,3)]x50)");
}

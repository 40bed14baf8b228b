//! The part of `infiniband/verbs.h` that we use. A test compares it with the header.
#![allow(non_camel_case_types, non_snake_case, reason = "the header's names, with __ for a dot")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use libloading::Library;

/// A pointer to a structure that only the library looks into.
pub(super) type Handle = *mut c_void;

/// Declares structures, and lists what C must say of them. One that ends in `..` goes on in C.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),* $(; $more:tt)? })*) => {
        $(#[repr(C)]
        #[derive(Clone, Copy)]
        pub(super) struct $name { $(pub $field: $type),* })*

        fn layouts() -> Vec<String> {
            let mut conditions = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                $(conditions.extend(field(name, stringify!($field), offset_of!($name, $field), size_of::<$type>()));)*
                let relation = [$(stringify!($more),)? ""][0].replace("..", ">");
                let relation = if relation.is_empty() { "<" } else { &relation };
                conditions.push(format!("sizeof({name}) {relation}= {}", size_of::<$name>()));
            )*
            conditions
        }
    };
}

/// A field whose name starts with `_` stands for others that we leave alone.
fn field(structure: &str, name: &str, offset: usize, size: usize) -> Option<String> {
    let name = name.replace("__", ".");
    let is_sized = format!("sizeof((({structure} *)0)->{name}) == {size}");
    (!name.starts_with('_'))
        .then(|| format!("offsetof({structure}, {name}) == {offset} && {is_sized}"))
}

type PollCq = unsafe extern "C" fn(Handle, c_int, *mut ibv_wc) -> c_int;
type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

structures! {
    ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64]; .. }
    ibv_context {
        device: Handle, _a: [usize; 11], ops__poll_cq: PollCq, _b: [usize; 13], ops__post_send: PostSend; ..
    }
    ibv_device_attr { _a: [u64; 28], _b: [u8; 3], phys_port_cnt: u8, _c: u32 }
    ibv_port_attr {
        state: c_int, max_mtu: c_int, active_mtu: c_int, gid_tbl_len: c_int, _a: [u32; 4],
        pkey_tbl_len: u16, lid: u16, _b: [u8; 10], link_layer: u8, _later: [u8; 81]
    }
    ibv_gid_entry { gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    ibv_mr { _a: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    ibv_wc { wr_id: u64, status: c_int, _a: [u32; 9] }
    ibv_global_route { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    ibv_ah_attr { grh: ibv_global_route, dlid: u16, sl: u8, _a: [u8; 2], is_global: u8, port_num: u8 }
    ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, _a: u32 }
    ibv_qp_init_attr {
        qp_context: Handle, send_cq: Handle, recv_cq: Handle, srq: Handle, cap: ibv_qp_cap,
        qp_type: c_int, sq_sig_all: c_int
    }
    ibv_qp_attr {
        qp_state: c_int, cur_qp_state: c_int, path_mtu: c_int, _a: [u32; 4], dest_qp_num: u32,
        qp_access_flags: c_uint, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        _b: [u8; 6], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, _c: [u8; 9]
    }
    ibv_qp { _a: [usize; 6], handle: u32, qp_num: u32; .. }
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_send_wr {
        wr_id: u64, next: Handle, sg_list: *mut ibv_sge, num_sge: c_int, opcode: c_int, _a: u64,
        wr__rdma__remote_addr: u64, wr__rdma__rkey: u32, _b: [u64; 9]
    }
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_PORT_DOWN: c_int = 1;
    IBV_PORT_ACTIVE: c_int = 4;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_ACCESS_LOCAL_WRITE: c_uint = 1;
    IBV_ACCESS_REMOTE_WRITE: c_uint = 2;
    IBV_ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;
    IBV_QPT_RC: c_int = 2;
    IBV_QPS_INIT: c_int = 1;
    IBV_QPS_RTR: c_int = 2;
    IBV_QPS_RTS: c_int = 3;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;
    IBV_WR_RDMA_WRITE: c_int = 0;
    IBV_WC_SUCCESS: c_int = 0;
}

/// What C must say of our structures and constants.
pub fn conditions() -> Vec<String> {
    let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));
    layouts().into_iter().chain(constants).collect()
}

/// A structure with nothing set.
///
/// # Safety
/// It must have no pointer to a function.
pub(super) unsafe fn zeroed<T: Copy>() -> T {
    // SAFETY: the others hold only numbers and raw pointers.
    unsafe { std::mem::zeroed() }
}

macro_rules! functions {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        /// `dlsym` gives each function's default version, which is the one in the header.
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($type),*) -> $result,)*
        }

        /// Each function with the Rust types of its parameters.
        pub const FUNCTIONS: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($type)),*])),*];

        impl Api {
            pub(super) fn of(library: &Library) -> Result<Self, String> {
                let old = |name| format!("libibverbs is older than rdma-core 34: it has no {name}");
                // SAFETY: each function is given the type that the header declares.
                unsafe {
                    Ok(Self { $($name: *library.get(stringify!($name)).map_err(|_| old(stringify!($name)))?,)* })
                }
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, Handle) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, c_uint, c_uint, *mut ibv_gid_entry, c_uint, usize) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> Handle;
    ibv_dealloc_pd(Handle) -> c_int;
    ibv_reg_mr_iova2(Handle, Handle, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_reg_dmabuf_mr(Handle, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, Handle, Handle, c_int) -> Handle;
    ibv_destroy_cq(Handle) -> c_int;
    ibv_create_qp(Handle, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(c_int) -> *const c_char;
}

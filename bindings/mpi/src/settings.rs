//! Environment variables and GPU detection.

use std::ffi::{CStr, CString, c_int};
use std::path::Path;

use crate::error::print_message;
use crate::host;

/// Reads the boolean environment variable `name`. An invalid value prints a warning and counts as false.
pub fn read_env_flag(name: &str) -> bool {
    let value = std::env::var_os(name).unwrap_or_default();
    parse_flag(&value.to_string_lossy()).unwrap_or_else(|| {
        print_once_per_job(format!("{name}={value:?} is ignored: use 1 or 0"));
        false
    })
}

pub fn parse_flag(value: &str) -> Option<bool> {
    match value.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "" | "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Prints `message` on the launcher's rank 0, which is identified without calling the host.
pub fn print_once_per_job(message: String) {
    let names = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
    if names.iter().find_map(std::env::var_os).is_none_or(|rank| rank == "0") {
        print_message(message);
    }
}

/// How one vendor's GPU support is detected.
struct GpuVendor {
    /// The runtime libraries, without version or suffix.
    libraries: &'static [&'static str],
    device_files: &'static [&'static str],
    /// The names that hosts give the function that says whether they accept this vendor's buffers.
    queries: &'static [&'static CStr],
}

const GPU_VENDORS: [GpuVendor; 3] = [
    GpuVendor {
        libraries: &["libcuda", "libcudart"],
        device_files: &["/dev/nvidiactl", "/dev/dxg"],
        queries: &[c"MPIX_Query_cuda_support"],
    },
    GpuVendor {
        libraries: &["libamdhip64", "libhsa-runtime64"],
        device_files: &["/dev/kfd"],
        queries: &[c"MPIX_Query_hip_support", c"MPIX_Query_rocm_support"],
    },
    GpuVendor {
        libraries: &["libze_loader"],
        device_files: &["/dev/dri"],
        queries: &[c"MPIX_Query_ze_support"],
    },
];

impl GpuVendor {
    fn owns_library(&self, path: &CStr) -> bool {
        let file_name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        // Python wheels bundle libraries under names such as `libcudart-d0da41ae.so.11.0`.
        self.libraries
            .iter()
            .any(|name| matches!(file_name.strip_prefix(name.as_bytes()), Some([b'.' | b'-', ..])))
    }

    /// `None` if the host has no query function.
    fn query_host_support(&self) -> Option<bool> {
        let addresses = self.queries.iter().filter_map(|query| host::find_function(query));
        // SAFETY: these extensions take nothing and return a flag, in every host that has them.
        let call =
            |address| unsafe { std::mem::transmute::<usize, unsafe extern "C" fn() -> c_int>(address)() };
        addresses.map(|address| call(address) != 0).max()
    }

    fn may_supply_buffers(&self, loaded_libraries: &[CString]) -> bool {
        if loaded_libraries.iter().any(|path| self.owns_library(path)) {
            return self.query_host_support() != Some(false);
        }
        // The program may load the runtime later. A device file alone proves little: most desktops have one.
        self.device_files.iter().any(|path| Path::new(path).exists())
            && self.query_host_support() == Some(true)
    }
}

/// Whether the program may pass buffers in GPU memory.
pub fn device_buffers_possible() -> bool {
    if read_env_flag("SHMCOLL_NO_GPU_BUFFERS") {
        return false;
    }
    let requests = ["I_MPI_OFFLOAD", "MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA", "MV2_USE_ROCM"];
    let requested = |name| std::env::var(name).is_ok_and(|value| parse_flag(&value) != Some(false));
    let loaded_libraries = host::list_loaded_libraries();
    requests.into_iter().any(requested)
        || GPU_VENDORS.iter().any(|vendor| vendor.may_supply_buffers(&loaded_libraries))
}

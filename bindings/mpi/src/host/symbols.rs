//! Finding the host's symbols at run time.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::OnceLock;

/// The address of one of the host's functions, looked up on first use.
pub struct Function {
    /// NUL-terminated.
    name: &'static str,
    address: OnceLock<Option<usize>>,
}

impl Function {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: OnceLock::new() }
    }

    #[inline]
    pub fn address(&self) -> Option<usize> {
        *self.address.get_or_init(|| find_function(CStr::from_bytes_with_nul(self.name.as_bytes()).ok()?))
    }
}

/// The definition that a program would reach without this library.
pub fn find_function(name: &CStr) -> Option<usize> {
    find_symbol(libc::RTLD_NEXT, name).or_else(|| find_symbol(find_local_mpi_library()?, name))
}

/// A variable of the host. The program is searched first, since the linker may have moved it there.
pub fn find_variable(name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    find_symbol(libc::RTLD_DEFAULT, &name).or_else(|| find_symbol(find_local_mpi_library()?, &name))
}

/// Whether the library that holds `PMPI_Init` also holds `marker`. A translator between ABIs does not.
pub fn host_defines(marker: &CStr) -> bool {
    let library_of = |name| find_library_base(find_function(name)?);
    library_of(marker).is_some_and(|library| Some(library) == library_of(c"PMPI_Init"))
}

/// The base address of the library that contains `address`.
fn find_library_base(address: usize) -> Option<*mut c_void> {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` accepts any address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(info.dli_fbase)
    }
}

fn find_symbol(library: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: `library` is a pseudo-handle, or comes from `dlopen` and is still open.
    Some(unsafe { libc::dlsym(library, name.as_ptr()) } as usize).filter(|&address| address != 0)
}

/// An MPI library that was loaded with `RTLD_LOCAL`, as Python does.
fn find_local_mpi_library() -> Option<*mut c_void> {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    if let Some(&library) = LIBRARY.get() {
        return Some(library as *mut c_void);
    }
    let interposed_init = find_symbol(libc::RTLD_DEFAULT, c"MPI_Init");
    let own_base = find_library_base((&raw const LIBRARY).addr());
    let library = list_loaded_libraries().iter().find_map(|path| {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no code runs.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if library.is_null() {
            return None;
        }
        let init = find_symbol(library, c"MPI_Init");
        if init != interposed_init && init.is_some_and(|init| find_library_base(init) != own_base) {
            return Some(library as usize);
        }
        // SAFETY: it was opened above, and none of its symbols is retained.
        unsafe { libc::dlclose(library) };
        None
    })?;
    Some(*LIBRARY.get_or_init(|| library) as *mut c_void)
}

pub fn list_loaded_libraries() -> Vec<CString> {
    unsafe extern "C" fn push_library_path(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record with a name, and the vector given below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: `push_library_path` casts its last argument back to this vector.
    unsafe { libc::dl_iterate_phdr(Some(push_library_path), (&raw mut paths).cast()) };
    paths.retain(|path| !path.is_empty());
    paths
}

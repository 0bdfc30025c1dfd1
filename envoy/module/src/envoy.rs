//! Envoy's callbacks, as its `abi.h` declares them, behind safe methods. Each is in Envoy 1.38: to
//! import one that an Envoy lacks would keep the module from loading there.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{NonNull, null, null_mut};

use crate::routes::RouteId;

/// Bytes that Envoy or the module owns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    start: *const u8,
    length: usize,
    owner: PhantomData<&'a [u8]>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct RawHeader<'a> {
    name: Buffer<'a>,
    value: Buffer<'a>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub enum Headers {
    Request = 0,
    Response = 2,
    ResponseTrailers = 3,
}

const DYNAMIC_METADATA: u32 = 0;
const RESPONSE_CODE: u32 = 15;
const SOURCE_ADDRESS: u32 = 24;
const LOG_ERROR: u32 = 4;

/// One stream's filter in Envoy. It cannot be made here: it is a hook's argument, and is valid,
/// on this thread, until that hook returns or a method takes it by value.
#[repr(transparent)]
pub struct Stream<'hook>(NonNull<c_void>, PhantomData<&'hook mut ()>);

/// Has Envoy call the `scheduled` hook on the stream's worker, unless the stream has ended.
pub struct Scheduler(NonNull<c_void>);

// SAFETY: Envoy documents that a scheduler may be committed to and deleted from any thread.
unsafe impl Send for Scheduler {}

macro_rules! callbacks {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("envoy_dynamic_module_callback_", stringify!($name))]
            fn $name($($argument: $kind),*) $(-> $result)?;
        )*}
    };
}

type Pointer = NonNull<c_void>;

callbacks! {
    fn is_validation_mode() -> bool;
    fn log(level: u32, message: Buffer);
    fn get_most_specific_route_config(stream: Pointer) -> RouteId;
    fn get_concurrency() -> u32;
    fn http_get_headers_size(stream: Pointer, map: Headers) -> usize;
    fn http_get_headers(stream: Pointer, map: Headers, headers: *mut RawHeader) -> bool;
    fn http_get_header(stream: Pointer, map: Headers, name: Buffer, value: &mut Buffer, index: usize, count: *mut usize) -> bool;
    fn http_set_header(stream: Pointer, map: Headers, name: Buffer, value: Buffer) -> bool;
    fn http_filter_get_attribute_string(stream: Pointer, id: u32, value: &mut Buffer) -> bool;
    fn http_filter_get_attribute_int(stream: Pointer, id: u32, value: &mut u64) -> bool;
    fn http_get_metadata_number(stream: Pointer, source: u32, namespace: Buffer, key: Buffer, value: &mut f64) -> bool;
    fn http_set_dynamic_metadata_string(stream: Pointer, namespace: Buffer, key: Buffer, value: Buffer);
    fn http_set_dynamic_metadata_number(stream: Pointer, namespace: Buffer, key: Buffer, value: f64);
    fn http_set_dynamic_metadata_bool(stream: Pointer, namespace: Buffer, key: Buffer, value: bool);
    fn http_send_response(stream: Pointer, status: u32, headers: *const RawHeader, count: usize, body: Buffer, details: Buffer);
    fn http_filter_continue_decoding(stream: Pointer);
    fn http_filter_scheduler_new(stream: Pointer) -> Pointer;
    fn http_filter_scheduler_commit(scheduler: Pointer, event: u64);
    fn http_filter_scheduler_delete(scheduler: Pointer);
}

impl<'a> Buffer<'a> {
    const NULL: Self = Self {
        start: null(),
        length: 0,
        owner: PhantomData,
    };

    fn of(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self {
            start: bytes.as_ptr(),
            length: bytes.len(),
            owner: PhantomData,
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        if self.start.is_null() {
            return &[];
        }
        // SAFETY: it comes from a slice, or from Envoy, which keeps it until the hook returns or the
        // module changes something. The lifetime is then that of the hook, or of a borrowed `Stream`.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

/// For the main thread.
pub fn is_validating() -> bool {
    // SAFETY: it takes nothing, and only reads Envoy's options.
    unsafe { is_validation_mode() }
}

/// For the main thread.
pub fn worker_count() -> usize {
    // SAFETY: it takes nothing, and only reads Envoy's options.
    unsafe { get_concurrency() as usize }
}

pub fn log_error(message: &str) {
    // SAFETY: Envoy reads the message before it returns, on any thread.
    unsafe { log(LOG_ERROR, Buffer::of(message)) }
}

/// What is read borrows the stream, and so cannot outlive a change.
impl Stream<'_> {
    pub fn request_headers(&self) -> Vec<(&[u8], &[u8])> {
        // SAFETY: the stream is valid.
        let count = unsafe { http_get_headers_size(self.0, Headers::Request) };
        let empty = RawHeader {
            name: Buffer::NULL,
            value: Buffer::NULL,
        };
        let mut headers = vec![empty; count];
        // SAFETY: the stream is valid, and there is room for as many as Envoy has just counted.
        unsafe { http_get_headers(self.0, Headers::Request, headers.as_mut_ptr()) };
        let pairs = headers.into_iter();
        pairs
            .map(|header| (header.name.bytes(), header.value.bytes()))
            .collect()
    }

    pub fn header(&self, map: Headers, name: &str) -> Option<&[u8]> {
        let mut value = Buffer::NULL;
        // SAFETY: the stream is valid, and the count may be null.
        let is_there =
            unsafe { http_get_header(self.0, map, Buffer::of(name), &mut value, 0, null_mut()) };
        is_there.then(|| value.bytes())
    }

    /// With its port. It follows the connection manager's `xff_num_trusted_hops`.
    pub fn client_address(&self) -> &[u8] {
        let mut address = Buffer::NULL;
        // SAFETY: the stream is valid.
        unsafe { http_filter_get_attribute_string(self.0, SOURCE_ADDRESS, &mut address) };
        address.bytes()
    }

    pub fn response_status(&self) -> Option<u16> {
        let mut status = 0;
        // SAFETY: the stream is valid.
        let is_there = unsafe { http_filter_get_attribute_int(self.0, RESPONSE_CODE, &mut status) };
        is_there.then_some(status as u16)
    }

    pub fn metadata_number(&self, namespace: &str, key: &str) -> Option<f64> {
        let (namespace, key, mut number) = (Buffer::of(namespace), Buffer::of(key), 0.0);
        // SAFETY: the stream is valid.
        let is_there = unsafe {
            http_get_metadata_number(self.0, DYNAMIC_METADATA, namespace, key, &mut number)
        };
        is_there.then_some(number)
    }

    /// What some module's `per_route_config_new` hook made for this route, or null.
    pub fn route_id(&self) -> RouteId {
        // SAFETY: the stream is valid.
        unsafe { get_most_specific_route_config(self.0) }
    }

    /// With no value, it removes the header.
    pub fn set_header(&mut self, map: Headers, name: &[u8], value: Option<&str>) {
        let value = value.map_or(Buffer::NULL, Buffer::of);
        // SAFETY: the stream is valid, and Envoy copies both texts.
        unsafe { http_set_header(self.0, map, Buffer::of(name), value) };
    }

    pub fn set_metadata_text(&mut self, namespace: &str, key: &str, value: &str) {
        let [namespace, key, value] = [namespace, key, value].map(Buffer::of);
        // SAFETY: the stream is valid, and Envoy copies the texts.
        unsafe { http_set_dynamic_metadata_string(self.0, namespace, key, value) }
    }

    pub fn set_metadata_number(&mut self, namespace: &str, key: &str, value: f64) {
        // SAFETY: the stream is valid, and Envoy copies the texts.
        unsafe {
            http_set_dynamic_metadata_number(self.0, Buffer::of(namespace), Buffer::of(key), value)
        }
    }

    pub fn set_metadata_flag(&mut self, namespace: &str, key: &str, value: bool) {
        // SAFETY: the stream is valid, and Envoy copies the texts.
        unsafe {
            http_set_dynamic_metadata_bool(self.0, Buffer::of(namespace), Buffer::of(key), value)
        }
    }

    pub fn scheduler(&self) -> Scheduler {
        // SAFETY: the stream is valid.
        Scheduler(unsafe { http_filter_scheduler_new(self.0) })
    }

    /// # Safety
    /// Envoy may run any of the stream's hooks before this returns, `destroy` among them, so the
    /// caller must hold no reference to its filter or config.
    pub unsafe fn reply<'a>(
        self,
        status: u16,
        headers: impl Iterator<Item = (&'a str, &'a str)>,
        body: &[u8],
        details: &str,
    ) {
        let raw = |(name, value): (&'a str, &'a str)| RawHeader {
            name: Buffer::of(name),
            value: Buffer::of(value),
        };
        let headers: Vec<_> = headers.map(raw).collect();
        let (body, details) = (Buffer::of(body), Buffer::of(details));
        // SAFETY: the stream is valid, and Envoy copies all the texts before it returns.
        unsafe {
            http_send_response(
                self.0,
                status.into(),
                headers.as_ptr(),
                headers.len(),
                body,
                details,
            )
        }
    }

    /// # Safety
    /// As for `reply`.
    pub unsafe fn resume(self) {
        // SAFETY: the stream is valid.
        unsafe { http_filter_continue_decoding(self.0) }
    }
}

impl Scheduler {
    pub fn commit(&self) {
        // SAFETY: it has not been deleted. Its worker still runs, since none is kept past the end of
        // its stream, and streams end before workers do.
        unsafe { http_filter_scheduler_commit(self.0, 0) }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { http_filter_scheduler_delete(self.0) }
    }
}

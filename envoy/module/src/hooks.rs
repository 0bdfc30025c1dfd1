//! What Envoy calls. A panic must not leave any of these, or Envoy would abort.
//!
//! Envoy hands back each box that a `new` hook has returned, as it was, until it gives it to the
//! `destroy` hook. It runs one stream's hooks on one thread, and destroys a config after its streams.

use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use weir::embedded::Weir;

use crate::config::{FilterConfig, RouteConfig};
use crate::envoy::{self, Buffer, Stream};
use crate::filter::{Filter, Step};
use crate::reply::Reply;
use crate::routes::RouteId;

const CONTINUE: u32 = 0;
/// With `StopIteration`, a request's body would take it on to the app.
const STOP_ALL_ITERATION_AND_WATERMARK: u32 = 4;

type Unused = *const c_void;

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

macro_rules! hooks {
    ($($(#[$doc:meta])* fn $name:ident($($argument:tt: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        // SAFETY: the name is Envoy's for this hook, and the signature is that in its `abi.h`.
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        extern "C" fn $name($($argument: $kind),*) $(-> $result)? $body
    )*};
}

hooks! {
    fn program_init() -> *const c_char {
        c"v0.2.0".as_ptr()
    }

    fn http_filter_config_new(_: Unused, _: Buffer, config: Buffer) -> Option<Box<FilterConfig>> {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| _ = atexit(stop_at_exit));
        accept(|| FilterConfig::new(config.bytes())).map(Box::new)
    }

    fn http_filter_config_destroy(config: Option<Box<FilterConfig>>) {
        guard(|| drop(config));
    }

    fn http_filter_per_route_config_new(_: Buffer, config: Buffer) -> RouteId {
        accept(|| RouteConfig::new(config.bytes()).map(RouteId::register)).unwrap_or_default()
    }

    fn http_filter_per_route_config_destroy(id: RouteId) {
        guard(|| id.forget());
    }

    /// The config is not in truth static, but outlives the filter.
    fn http_filter_new(config: &'static FilterConfig, _: Unused) -> Box<Filter<'static>> {
        Box::new(Filter::new(config))
    }

    fn http_filter_destroy(filter: Option<Box<Filter>>) {
        guard(|| drop(filter));
    }

    fn http_filter_request_headers(stream: Stream, filter: *mut Filter, _: bool) -> u32 {
        // SAFETY: it is this stream's filter.
        match unsafe { advance(stream, filter) } {
            Some(_) => CONTINUE,
            None => STOP_ALL_ITERATION_AND_WATERMARK,
        }
    }

    fn http_filter_scheduled(stream: Stream, filter: *mut Filter, _: u64) {
        // SAFETY: it is this stream's filter.
        if let Some(stream) = unsafe { advance(stream, filter) } {
            // SAFETY: no reference to the filter is left.
            unsafe { stream.resume() }
        }
    }

    fn http_filter_response_headers(stream: Stream, filter: Option<&mut Filter>, _: bool) -> u32 {
        guard(|| filter.map(|filter| filter.add_response_headers(stream)));
        CONTINUE
    }

    fn http_filter_stream_complete(stream: Stream, filter: Option<&mut Filter>) {
        guard(|| filter.map(|filter| filter.end(&stream)));
    }
}

/// Envoy refuses a module without them. In C's calling convention, arguments that are not read
/// need not be declared.
macro_rules! idle_hooks {
    ($($name:ident)*) => { hooks! {$(fn $name() -> u32 { CONTINUE })*} };
}

idle_hooks! {
    http_filter_request_body http_filter_request_trailers
    http_filter_response_body http_filter_response_trailers
    http_filter_http_callout_done
    http_filter_http_stream_headers http_filter_http_stream_data http_filter_http_stream_trailers
    http_filter_http_stream_complete http_filter_http_stream_reset
    http_filter_downstream_above_write_buffer_high_watermark
    http_filter_downstream_below_write_buffer_low_watermark
}

/// Here and not in `config_destroy`, which a worker may run, and which also ends a listener.
extern "C" fn stop_at_exit() {
    guard(Weir::stop_all);
}

/// `None` after a panic.
fn guard<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// With `None`, Envoy rejects the config, but does not say why.
fn accept<T>(read: impl FnOnce() -> anyhow::Result<T>) -> Option<T> {
    let config = guard(read)?.inspect_err(|error| envoy::log_error(&format!("Weir: {error:#}")));
    config.ok()
}

/// Gives the stream back if its request may go on.
///
/// # Safety
/// `filter` must be that of `stream`.
unsafe fn advance<'hook>(mut stream: Stream<'hook>, filter: *mut Filter) -> Option<Stream<'hook>> {
    // SAFETY: no other hook of this stream is running, and the borrow ends before the reply.
    let step = guard(|| unsafe { &mut *filter }.advance(&mut stream));
    let reply = match step {
        Some(Step::Forward) => return Some(stream),
        Some(Step::Wait) => return None,
        Some(Step::Reply(reply)) => reply,
        None => Reply::unavailable(&stream),
    };
    let headers = reply
        .headers
        .iter()
        .map(|header| (&*header.name, &*header.value));
    // SAFETY: no reference to the filter or its configs is used again.
    unsafe {
        stream.reply(
            reply.refusal.status,
            headers,
            &reply.refusal.body,
            Reply::DETAILS,
        )
    };
    None
}

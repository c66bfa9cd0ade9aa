//! A store with which a test delays, fails or watches the requests to another.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rankwise::{Result, Store};

/// A request that has yet to reach the store.
pub struct StoreRequest<'a> {
    /// The name of the method of [`Store`].
    pub method: &'static str,
    /// The key that it is about.
    pub key: &'a str,
    send: &'a mut dyn FnMut(),
}

impl StoreRequest<'_> {
    /// Passes it on to the store.
    pub fn send(self) {
        (self.send)();
    }
}

impl fmt::Debug for StoreRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}", self.method, self.key)
    }
}

type Intercept = dyn Fn(StoreRequest<'_>) -> Result<()> + Send + Sync;

/// Hands every request to a function, which either sends it on or returns an error.
pub struct InterceptedStore {
    store: Arc<dyn Store>,
    intercept: Box<Intercept>,
}

impl InterceptedStore {
    /// The caller of a request gets the error of `intercept`, if any, and otherwise the store's reply.
    pub fn new(
        store: Arc<dyn Store>,
        intercept: impl Fn(StoreRequest<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { store, intercept: Box::new(intercept) })
    }

    /// Calls `hook` with the key of each request, before the request is sent on.
    pub fn with_hook(
        store: Arc<dyn Store>,
        hook: impl Fn(&str) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Self::new(store, move |request| {
            hook(request.key);
            request.send();
            Ok(())
        })
    }

    fn call<T>(&self, method: &'static str, key: &str, send: impl Fn() -> Result<T>) -> Result<T> {
        let mut reply = None;
        (self.intercept)(StoreRequest { method, key, send: &mut || reply = Some(send()) })?;
        reply.expect("the request was neither sent nor failed")
    }
}

impl Store for InterceptedStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call("set", key, || self.store.set(key, value))
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.call("wait", key, || self.store.wait(key, timeout))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.call("add", key, || self.store.add(key, amount))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.call("compare_set", key, || self.store.compare_set(key, expected, desired))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.call("delete", key, || self.store.delete(key))
    }

    fn is_served_by_this_process(&self) -> bool {
        self.store.is_served_by_this_process()
    }
}

impl fmt::Debug for InterceptedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InterceptedStore").field("store", &self.store).finish_non_exhaustive()
    }
}

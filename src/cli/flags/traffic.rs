//! The limits on clients that follow the memory, and what clients can take within them.

use super::LimitArgs;
use crate::engine::Limits;
use crate::router::ConnectionLimits;
use std::num::NonZeroUsize;
use std::time::Duration;

/// Its task, and hyper's buffers once they have grown.
const CONNECTION_BYTES: u64 = 80 << 10;
/// Several for each request that is admitted by default.
const FEWEST_CONNECTIONS: NonZeroUsize = NonZeroUsize::new(512).unwrap();
/// What a token takes on its way to a caller of `/tokenize`.
const TOKEN_BYTES: usize = 128;

pub struct Traffic {
    pub connections: ConnectionLimits,
    pub listed_tokens: usize,
    pub grammar_bytes: u32,
}

impl Traffic {
    pub fn new(flags: &LimitArgs, memory_bytes: usize) -> Traffic {
        let most = ConnectionLimits::default();
        let share = (memory_bytes / 32).clamp(8 << 20, most.max_buffer_bytes);
        let count = NonZeroUsize::new(memory_bytes / (2 << 20)).unwrap_or(FEWEST_CONNECTIONS);
        let count = count.clamp(FEWEST_CONNECTIONS, most.max_connections);
        let connections = ConnectionLimits {
            max_connections: flags.max_connections.unwrap_or(count),
            client_timeout: Duration::from_secs(flags.client_timeout),
            max_buffer_bytes: flags.max_buffer_bytes.unwrap_or(share),
        };
        let tokens = share.max(connections.max_buffer_bytes) / TOKEN_BYTES;
        let limits = Limits::default();
        let grammar_bytes = match flags.disable_grammar_support {
            true => 0,
            false => (memory_bytes / 16).min(limits.grammar_bytes as usize) as u32,
        };
        Traffic { connections, listed_tokens: tokens.min(limits.max_listed_tokens), grammar_bytes }
    }

    pub fn bytes(&self) -> u64 {
        let ConnectionLimits { max_connections, max_buffer_bytes, .. } = self.connections;
        // Large bodies, the others, and what the allocator keeps of them.
        let bodies = (max_buffer_bytes as u64).saturating_mul(3);
        let sockets = (max_connections.get() as u64).saturating_mul(CONNECTION_BYTES);
        let others = (self.listed_tokens * TOKEN_BYTES) as u64 + u64::from(self.grammar_bytes);
        bodies.saturating_add(sockets).saturating_add(others)
    }
}

package wire

import (
	"bytes"
	"math/bits"
	"sync"
)

// Caddy's heap is small, so without reuse a few large messages would start a
// garbage collection.

// smallest is the size below which the allocator does as well as a pool.
const smallest = 8 << 10

var (
	// buffers gather messages whose length is not yet known.
	buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}
	// spare[i] holds slices with room for 1<<i bytes.
	spare [bits.UintSize]sync.Pool
)

func getBuffer() *bytes.Buffer { return buffers.Get().(*bytes.Buffer) }

func putBuffer(b *bytes.Buffer) {
	b.Reset()
	buffers.Put(b)
}

// allocate is an empty slice with room for size bytes: a recycled message's, if there is one.
func allocate(size int) []byte {
	if size < smallest {
		return make([]byte, 0, size)
	}
	class := bits.Len(uint(size - 1))
	if used, ok := spare[class].Get().(*[]byte); ok {
		return (*used)[:0]
	}
	return make([]byte, 0, 1<<class)
}

// Recycle lets later messages use this one's memory. Neither it nor any
// relabelled copy of it may be used again.
func (m *Message) Recycle() {
	if cap(m.raw) >= smallest {
		spare[bits.Len(uint(cap(m.raw)))-1].Put(new(m.raw))
	}
}

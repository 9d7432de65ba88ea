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

// clone copies text, into the memory of a recycled message if there is one.
func clone(text []byte) []byte {
	if len(text) < smallest {
		return bytes.Clone(text)
	}
	class := bits.Len(uint(len(text) - 1))
	if used, ok := spare[class].Get().(*[]byte); ok {
		return append((*used)[:0], text...)
	}
	return append(make([]byte, 0, 1<<class), text...)
}

// Recycle lets later messages use this one's memory. Neither it nor any
// relabelled copy of it may be used again.
func (m *Message) Recycle() {
	if raw := m.raw; cap(raw) >= smallest {
		spare[bits.Len(uint(cap(raw)))-1].Put(&raw)
	}
}

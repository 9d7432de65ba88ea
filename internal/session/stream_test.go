package session

import (
	"errors"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

func TestAQuietStreamCarriesComments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := httptest.NewRecorder()
		out := newStream(w, true, nil)
		time.Sleep(2*keepAlive + time.Second)
		if out.forgo() {
			t.Error("a stream that has begun became a plain response")
		}
		out.finish(wire.NewResult("1", "{}"))
		want := ": keep-alive\n\n: keep-alive\n\nevent: message\ndata: " + `{"jsonrpc":"2.0","id":1,"result":{}}` + "\n\n"
		if w.Body.String() != want {
			t.Errorf("got %q", w.Body)
		}
	})
}

// stalled is a client that reads nothing.
type stalled struct {
	*httptest.ResponseRecorder
	deadline chan struct{}
}

func (s stalled) FlushError() error {
	<-s.deadline
	return errors.New("deadline passed")
}

func (s stalled) SetWriteDeadline(time.Time) error {
	select {
	case <-s.deadline:
	default:
		close(s.deadline)
	}
	return nil
}

func TestAClientThatStopsReadingIsCutOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broken := make(chan struct{})
		out := newStream(stalled{httptest.NewRecorder(), make(chan struct{})}, true, func() { close(broken) })
		out.begin()
		synctest.Wait()
		note := wire.NewNotification("x", wire.Object(wire.Member("text", wire.Quote(strings.Repeat("x", 1<<20)))))
		taken := 0
		for taken < 100 && out.send(note) {
			taken++
		}
		if want := maxQueued >> 20; taken != want {
			t.Errorf("it took %d MiB, want %d", taken, want)
		}
		<-broken
		out.finish()
	})
}

package snapsync.client;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.BufferedInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.lang.System.Logger.Level;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.Socket;
import java.time.Duration;
import javax.net.ssl.SSLParameters;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.SSLSocketFactory;

/**
 * Sends HTTP/1.1 requests without a body, one at a time, and keeps the socket between them.
 *
 * <p>Neither HTTP client of Java 17 can both notice a silent link and stop cleanly. The timeout of
 * {@code HttpClient} ends at the headers, and its thread cannot be stopped. {@code
 * HttpURLConnection.disconnect} blocks while another thread reads the body. A socket has a timeout
 * on every read, needs no thread, and can be closed from anywhere.
 */
final class HttpConnection implements AutoCloseable {
    private static final int MAX_CONNECT_MILLIS = 5000;

    private final Settings settings;

    /** The TCP socket. Closing it never blocks, whereas closing a TLS socket may. */
    private Socket tcpSocket;
    private boolean closed;

    // Only the thread that sends requests uses these.
    private Node connectedNode;
    private Socket socket;
    private InputStream input;
    private HttpResponse lastResponse;

    HttpConnection(Settings settings) {
        this.settings = settings;
    }

    /** Sends a request. The timeout limits each silence, before the headers or within the body. */
    HttpResponse send(Node node, String method, String path, Duration timeout) throws IOException {
        int timeoutMillis = (int) Math.max(1, timeout.toMillis());
        boolean canReuse = node.equals(connectedNode)
                && lastResponse != null
                && lastResponse.leftConnectionReusable();
        lastResponse = null;
        if (!canReuse) {
            connect(node, Math.min(timeoutMillis, MAX_CONNECT_MILLIS));
        }
        String request = method + " " + node.pathPrefix() + path + " HTTP/1.1\r\n"
                + "Host: " + node.authority() + "\r\n"
                + "User-Agent: snapsync-java\r\n"
                + "Accept-Encoding: gzip\r\n"
                + (settings.token() == null
                        ? "" : "Authorization: Bearer " + settings.token() + "\r\n")
                + "\r\n";
        socket.setSoTimeout(timeoutMillis);
        socket.getOutputStream().write(request.getBytes(US_ASCII));
        lastResponse = HttpResponse.read(input);
        return lastResponse;
    }

    /** Closes the socket. The next request opens a new one. */
    void disconnect() {
        connectedNode = null;
        closeSocket();
    }

    /** Makes the request in flight fail at once, and all later ones. Any thread may call it. */
    @Override
    public synchronized void close() {
        closed = true;
        closeSocket();
    }

    private void connect(Node node, int timeoutMillis) throws IOException {
        disconnect();
        socket = connectToAnyAddress(node, timeoutMillis);
        socket.setTcpNoDelay(true);
        socket.setSoTimeout(timeoutMillis);
        if (node.secure()) {
            socket = startTls(socket, node);
        }
        input = new BufferedInputStream(socket.getInputStream());
        connectedNode = node;
    }

    private Socket connectToAnyAddress(Node node, int timeoutMillis) throws IOException {
        IOException lastFailure = null;
        for (InetAddress address : InetAddress.getAllByName(node.host())) {
            Socket candidate = replaceSocket();
            try {
                candidate.connect(new InetSocketAddress(address, node.port()), timeoutMillis);
                return candidate;
            } catch (IOException failure) {
                lastFailure = failure;
            }
        }
        throw new IOException("cannot connect: " + Log.describe(lastFailure), lastFailure);
    }

    private Socket startTls(Socket plain, Node node) throws IOException {
        SSLSocketFactory factory = settings.sslContext() == null
                ? (SSLSocketFactory) SSLSocketFactory.getDefault()
                : settings.sslContext().getSocketFactory();
        SSLSocket tls = (SSLSocket) factory.createSocket(plain, node.host(), node.port(), true);
        // Without this, a TLS socket accepts a trusted certificate for any other host.
        SSLParameters parameters = tls.getSSLParameters();
        parameters.setEndpointIdentificationAlgorithm("HTTPS");
        tls.setSSLParameters(parameters);
        tls.startHandshake();
        return tls;
    }

    private synchronized Socket replaceSocket() throws IOException {
        if (closed) {
            throw new IOException("the client is closed");
        }
        closeSocket();
        tcpSocket = new Socket(Proxy.NO_PROXY);
        return tcpSocket;
    }

    private synchronized void closeSocket() {
        try {
            if (tcpSocket != null) {
                tcpSocket.close();
            }
        } catch (IOException error) {
            Log.LOGGER.log(Level.DEBUG, "cannot close a socket", error);
        }
    }
}

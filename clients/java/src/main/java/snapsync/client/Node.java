package snapsync.client;

import java.net.MalformedURLException;
import java.net.URI;
import java.net.URISyntaxException;
import java.net.URL;

/** The address of a node. The path prefix has no trailing slash. */
record Node(boolean secure, String host, int port, String authority, String pathPrefix) {
    private static final int MAX_PORT = 65_535;

    /** Parses a node's URL. Errors do not quote it, since it may contain a password. */
    static Node parse(String text) {
        URL url;
        try {
            // URI checks the syntax, but only URL accepts a host name with an underscore.
            url = URI.create(new URI(text).toASCIIString()).toURL();
        } catch (URISyntaxException | MalformedURLException | IllegalArgumentException error) {
            throw badUrl();
        }
        boolean secure = url.getProtocol().equals("https");
        boolean isHttp = secure || url.getProtocol().equals("http");
        int port = url.getPort() < 0 ? url.getDefaultPort() : url.getPort();
        if (!isHttp || url.getHost().isEmpty() || port == 0 || port > MAX_PORT) {
            throw badUrl();
        }
        if (url.getUserInfo() != null || url.getQuery() != null || url.getRef() != null) {
            throw new IllegalArgumentException(
                    "a node's URL must have no user, password, query or fragment");
        }
        String hostWithoutBrackets = url.getHost().replaceAll("[\\[\\]]", "");
        String pathPrefix = url.getPath().replaceAll("/+$", "");
        return new Node(secure, hostWithoutBrackets, port, url.getAuthority(), pathPrefix);
    }

    private static IllegalArgumentException badUrl() {
        return new IllegalArgumentException(
                "a node's URL must look like http://HOST:PORT or https://HOST/PREFIX");
    }

    @Override
    public String toString() {
        return (secure ? "https://" : "http://") + authority + pathPrefix;
    }
}

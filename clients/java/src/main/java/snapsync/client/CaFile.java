package snapsync.client;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateException;
import java.security.cert.CertificateFactory;
import java.util.Collection;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/** Reads a PEM file of trusted certificates. */
final class CaFile {
    private CaFile() {
    }

    /** Returns a context that trusts only the file's certificates. */
    static SSLContext load(Path file) {
        Collection<? extends Certificate> certificates = readCertificates(file);
        try {
            KeyStore store = KeyStore.getInstance(KeyStore.getDefaultType());
            store.load(null, null);
            for (Certificate certificate : certificates) {
                store.setCertificateEntry("ca-" + store.size(), certificate);
            }
            TrustManagerFactory trust =
                    TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
            trust.init(store);
            SSLContext context = SSLContext.getInstance("TLS");
            context.init(null, trust.getTrustManagers(), null);
            return context;
        } catch (GeneralSecurityException | IOException error) {
            throw new IllegalArgumentException(
                    "cannot use the CA file " + file + ": " + error, error);
        }
    }

    private static Collection<? extends Certificate> readCertificates(Path file) {
        try {
            ByteArrayInputStream pem = new ByteArrayInputStream(Files.readAllBytes(file));
            Collection<? extends Certificate> certificates =
                    CertificateFactory.getInstance("X.509").generateCertificates(pem);
            if (certificates.isEmpty()) {
                throw new CertificateException("the file has no certificate");
            }
            return certificates;
        } catch (IOException error) {
            throw new IllegalArgumentException(
                    "cannot read the CA file " + file + ": " + error, error);
        } catch (CertificateException error) {
            throw new IllegalArgumentException(
                    "the CA file " + file + " is not a PEM file of certificates", error);
        }
    }
}

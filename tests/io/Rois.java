import ij.gui.*;
import ij.io.*;
import java.awt.Point;
import java.io.*;
import java.util.*;
import java.util.zip.*;

/** `Rois IN OUT` has ImageJ read the zip IN (or draw shapes, for "-"), save OUT, and print each plane and pixels. */
public class Rois {
    static List<Roi> drawn() {
        List<Roi> rois = new ArrayList<>();
        Random random = new Random(0);
        for (int i = 0; i < 24; i++) {
            int count = 3 + random.nextInt(6);
            float[] x = new float[count], y = new float[count];
            for (int j = 0; j < count; j++) {
                double angle = 2 * Math.PI * j / count, radius = 8 + 14 * random.nextDouble();
                x[j] = (float) (40 + radius * Math.cos(angle));
                y[j] = (float) (40 + radius * Math.sin(angle));
                if (i % 2 == 0) {
                    x[j] = Math.round(x[j]);
                    y[j] = Math.round(y[j]);
                }
            }
            PolygonRoi polygon = new PolygonRoi(x, y, count, Roi.POLYGON);
            if (i % 3 == 0) polygon.fitSpline();
            rois.add(polygon);
        }
        rois.add(new Roi(5, 7, 20, 11));
        rois.add(new Roi(5, 7, 40, 31, 14));
        rois.add(new OvalRoi(10, 12, 31, 18));
        rois.add(new EllipseRoi(10, 12, 60, 50, 0.5));
        rois.add(new RotatedRectRoi(20, 20, 60, 45, 12));
        rois.add(new ShapeRoi(new OvalRoi(5, 5, 50, 50)).not(new ShapeRoi(new Roi(20, 20, 8, 8))));
        rois.add(new ShapeRoi(new java.awt.geom.Ellipse2D.Float(5, 5, 40, 30)));
        return rois;
    }

    public static void main(String[] arguments) throws IOException {
        List<Roi> rois = arguments[0].equals("-") ? drawn() : new ArrayList<>();
        if (rois.isEmpty()) {
            try (ZipInputStream zip = new ZipInputStream(new FileInputStream(arguments[0]))) {
                while (zip.getNextEntry() != null) rois.add(RoiDecoder.openFromByteArray(zip.readAllBytes()));
            }
        }
        try (ZipOutputStream zip = new ZipOutputStream(new FileOutputStream(arguments[1]))) {
            for (int i = 0; i < rois.size(); i++) {
                byte[] saved = RoiEncoder.saveAsByteArray(rois.get(i));
                zip.putNextEntry(new ZipEntry(i + ".roi"));
                zip.write(saved);
                Roi roi = RoiDecoder.openFromByteArray(saved);
                StringBuilder line = new StringBuilder(roi.getTPosition() + " " + roi.getZPosition());
                for (Point point : roi.getContainedPoints()) line.append(" " + point.x + " " + point.y);
                System.out.println(line);
            }
        }
    }
}

import javax.jms.*;

/** Arguments: FACTORY URL USER send|take QUEUE KIND... Each message has its kind in the property `kind`. */
public class Jms {
    public static void main(String[] args) throws Exception {
        Object factory = Class.forName(args[0]).getConstructor(String.class).newInstance(args[1]);
        Connection connection = ((ConnectionFactory) factory).createConnection(args[2], args[2]);
        connection.start();
        // Only in a transaction does Classic's client reject a message that has been delivered too often.
        Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
        Destination place = session.createQueue(args[4]);
        if (args[3].equals("send")) {
            MessageProducer producer = session.createProducer(place);
            for (int i = 5; i < args.length; i++) {
                Message message = make(session, args[i]);
                message.setStringProperty("kind", args[i]);
                producer.send(message);
            }
        } else {
            MessageConsumer consumer = session.createConsumer(place);
            for (int i = 5; i < args.length; i++) {
                Message message = consumer.receive(10000);
                if (message == null) break;
                System.out.println("took " + message.getStringProperty("kind") + " " + content(message));
            }
        }
        session.commit();
        connection.close();
        System.exit(0);
    }

    static Message make(Session session, String kind) throws JMSException {
        if (kind.startsWith("map")) {
            MapMessage map = session.createMapMessage();
            for (int i = 0; i < Integer.parseInt(kind.substring(3)); i++) map.setString("key" + i, "precious");
            return map;
        }
        if (kind.startsWith("stream")) {
            StreamMessage stream = session.createStreamMessage();
            if (kind.equals("streambytes")) stream.writeBytes("abcd".getBytes());
            stream.writeString("precious");
            return stream;
        }
        switch (kind) {
            case "object": return session.createObjectMessage("precious");
            case "emptybytes": return session.createBytesMessage();
            case "emptytext": return session.createTextMessage("");
            case "bare": return session.createMessage();
            case "chinese": return session.createTextMessage("\u6e29\u5ea6");
            default: return session.createTextMessage(kind);
        }
    }

    static Object content(Message message) throws JMSException {
        if (message instanceof MapMessage) return ((MapMessage) message).getString("key0");
        if (message instanceof ObjectMessage) return ((ObjectMessage) message).getObject();
        if (message instanceof StreamMessage) {
            Object first = ((StreamMessage) message).readObject();
            return first instanceof String ? first : ((StreamMessage) message).readObject();
        }
        return "";
    }
}
